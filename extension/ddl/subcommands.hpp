#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/pg_list.h"
}

// The checks that only a command's parse tree can choose, such as one for each column that an ALTER TABLE
// drops. `owner` is the extension's. Used inside pg::call().
namespace outbox {

// Returns the calls for the end of the command. Without `concerns_extension` it checks nothing, but still
// returns them: a table can be captured while the command waits for its lock.
List* check_subcommands_before(Node* command, Oid owner, bool concerns_extension);

void check_subcommands_after(Node* command, Oid owner);

} // namespace outbox
