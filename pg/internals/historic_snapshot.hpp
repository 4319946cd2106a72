#pragma once

#include <span>

#include "pg/memory.hpp"

extern "C" {
#include "replication/logical.h"
}

// Reads the catalogs of the past outside the output plugin's callbacks, and of the present inside one.
// The server itself only does the opposite.
namespace outbox::pg {

// Runs `body` in a transaction of its own, with the catalogs as the context's record found them. That leaves
// out what the record's own transaction has changed. An error leaves the transaction for the caller to abort.
void with_committed_catalogs(LogicalDecodingContext* context, const std::function<void()>& body);

// The catalogs as a transaction saw them after its own DDL. For use at its commit record: before that, the
// catalog rows of a subtransaction could be rolled back and pruned while they are being read.
class TransactionCatalogs {
public:
    TransactionCatalogs(LogicalDecodingContext* context, TransactionId top, XLogRecPtr first_lsn,
                        std::span<const TransactionId> committed_children);

    // As with_committed_catalogs(), when the transaction had run the commands before `command`.
    void read(CommandId command, const std::function<void()>& body);

private:
    void invalidate_caches() const;

    const ReorderBufferTXN& transaction_;
    Memory memory_{"pg_outbox transaction's catalogs"};
    std::vector<TransactionId> xids_;
    HTAB* tuple_cids_ = nullptr;
    // After an error, it stays registered until the transaction is aborted, when this object is gone.
    static inline SnapshotData snapshot_{};
};

// Inside pg::call(), in a callback of the plugin for which the server has no table open. Runs `body` outside
// any transaction, so that it can commit its own. The server's transaction around the callbacks only serves
// to read catalogs, so a new one takes its place afterwards.
void leave_decoding_for(const std::function<void()>& body);

} // namespace outbox::pg
