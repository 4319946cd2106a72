#pragma once

#include "pg/server.hpp"

extern "C" {
#include "replication/logical.h"
}

// What the relay does to the server's reorder buffer, so that only wanted changes get there. Each function
// acts at the context's current record, inside pg::call(). With outbox.skip_foreign_wal off, only
// ignore_streamed_aborts() is called.
namespace outbox::pg::reorder_buffer {

// Makes the transaction known, which keeps the slot's restart point from passing this record.
void note_transaction(LogicalDecodingContext* context, TransactionId xid);

// What decoding does before it buffers a change: the transaction gets an entry and a snapshot, which hold
// back the slot's WAL and catalog_xmin. False if the server would pass over the change.
bool prepare_for_change(LogicalDecodingContext* context, TransactionId xid);

// Tells the server that the record's subtransaction belongs to `top`.
void assign_to(LogicalDecodingContext* context, TransactionId top);

// Has the server take the record for one that `xid` wrote. It edits the reader's copy, and not the WAL.
void attribute_to(LogicalDecodingContext* context, TransactionId xid);

// Puts a logical message among the changes of the record's transaction. The plugin gets it in their order.
void queue_message(LogicalDecodingContext* context, std::string_view message);

// The transaction's entry, which is made if there is none.
ReorderBufferTXN& find_transaction(LogicalDecodingContext* context, TransactionId xid, XLogRecPtr first_lsn);

bool has_catalog_changes(LogicalDecodingContext* context, TransactionId xid);

// Bytes of changes in memory.
inline Size size(const LogicalDecodingContext* context) {
    return context->reorder->size;
}

// Lets the changes that `reader` reads again, from `first_lsn` on, be added to the transaction whose commit
// is the context's record. Meanwhile the context's record is that of `reader`.
class LateChanges {
public:
    LateChanges(LogicalDecodingContext* context, XLogReaderState* reader, TransactionId top,
                XLogRecPtr first_lsn);

    // The subtransaction to attribute them to.
    TransactionId xid() const { return xid_; }
    // No destructor, since a server error would jump over it. Such an error ends the relay.
    void finish() const { context_->reader = commit_; }

private:
    LogicalDecodingContext* context_;
    XLogReaderState* commit_;
    TransactionId xid_;
};

// Works around a fault of PostgreSQL 18, for any consumer of the plugin. When it discards a rolled-back
// transaction instead of spilling it, it marks the subtransactions as streamed. At their abort record it
// would then fail, every time, for lack of a streaming callback.
void ignore_streamed_aborts(LogicalDecodingContext* context);

} // namespace outbox::pg::reorder_buffer
