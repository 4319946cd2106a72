#pragma once

#include "pg/server.hpp"

#include <vector>

extern "C" {
#include "access/xlogdefs.h"
}

// Tells a slot that served a stream on this server from a copy of the primary's, which looks the same in
// pg_replication_slots. The former has a file of ours in its directory, which the server removes with the
// slot. The file names the directory's inode, so it does not count in a copy of that directory.
namespace outbox::slot {

struct Origin {
    std::string slot_name;
    Oid database = InvalidOid;
    TimeLineID timeline = 0; // on which this server last had it as a primary
};

// For a stream's slot in the current database. It does nothing if the slot is gone.
void mark_as_primary(const std::string& name);
void unmark(const std::string& name);
// Needs no shared memory.
std::vector<Origin> marked_slots();

} // namespace outbox::slot
