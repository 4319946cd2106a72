#pragma once

#include <unordered_map>

#include "pg/server.hpp"

extern "C" {
#include "replication/logical.h"
}

namespace outbox {

// Passes over the changes of tables that are not outboxes. The server would copy each into the reorder
// buffer, and spill it to disk, before the plugin could refuse it. Used inside pg::call().
class ForeignWal {
public:
    // True if the reader's record needs no decoding. Every record must come through here.
    bool skip(LogicalDecodingContext* context);

    // The two kinds of record that change what a file is known to be.
    void note_running(TransactionId oldest) { oldest_running_ = oldest; }
    void note_catalog_change(ReorderBuffer* buffer);

private:
    enum class Holder : std::uint8_t { unknown, foreign, outbox, outbox_toast };

    Holder holder_of_file(LogicalDecodingContext* context, Oid tablespace, Oid number);
    static Holder look_up(Oid tablespace, Oid number);

    std::unordered_map<std::uint64_t, Holder> holders_; // by tablespace and file number
    TransactionId oldest_running_ = InvalidTransactionId;
};

} // namespace outbox
