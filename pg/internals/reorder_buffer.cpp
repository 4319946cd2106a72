#include "pg/internals/reorder_buffer.hpp"

#include <algorithm>

extern "C" {
#include "access/transam.h"
#include "replication/reorderbuffer.h"
#include "replication/snapbuild.h"
}

namespace outbox::pg::reorder_buffer {

void note_transaction(LogicalDecodingContext* context, TransactionId xid) {
    ReorderBufferProcessXid(context->reorder, xid, context->reader->ReadRecPtr);
}

bool prepare_for_change(LogicalDecodingContext* context, TransactionId xid) {
    note_transaction(context, xid);
    return SnapBuildProcessChange(context->snapshot_builder, xid, context->reader->ReadRecPtr);
}

void assign_to(LogicalDecodingContext* context, TransactionId top) {
    XLogReaderState* reader = context->reader;
    ReorderBufferAssignChild(context->reorder, top, XLogRecGetXid(reader), reader->ReadRecPtr);
}

void attribute_to(LogicalDecodingContext* context, TransactionId xid) {
    context->reader->record->header.xl_xid = xid;
    context->reader->record->toplevel_xid = InvalidTransactionId;
}

void queue_message(LogicalDecodingContext* context, std::string_view message) {
    XLogReaderState* reader = context->reader;
    if (SnapBuildProcessChange(context->snapshot_builder, XLogRecGetXid(reader), reader->ReadRecPtr))
        ReorderBufferQueueMessage(context->reorder, XLogRecGetXid(reader), nullptr, reader->ReadRecPtr, true,
                                  "", message.size(), message.data());
}

ReorderBufferTXN& find_transaction(LogicalDecodingContext* context, TransactionId xid, XLogRecPtr first_lsn) {
    ReorderBufferProcessXid(context->reorder, xid, first_lsn);
    // The server exports no lookup, but remembers its last.
    if (context->reorder->by_txn_last_xid != xid || context->reorder->by_txn_last_txn == nullptr)
        elog(ERROR, "could not find transaction %u in the reorder buffer", xid);
    return *context->reorder->by_txn_last_txn;
}

bool has_catalog_changes(LogicalDecodingContext* context, TransactionId xid) {
    return ReorderBufferXidHasCatalogChanges(context->reorder, xid);
}

// The reorder buffer keeps each subtransaction's changes in WAL order, and merges them. So changes that come
// late need a subtransaction of their own. Its id is too far ahead for any record or row to have it.
LateChanges::LateChanges(LogicalDecodingContext* context, XLogReaderState* reader, TransactionId top,
                         XLogRecPtr first_lsn)
    : context_(context), commit_(context->reader),
      xid_(std::max(ReadNextTransactionId() + (1U << 30), FirstNormalTransactionId)) {
    ReorderBufferAssignChild(context->reorder, top, xid_, first_lsn);
    ReorderBufferCommitChild(context->reorder, top, xid_, commit_->ReadRecPtr, commit_->EndRecPtr);
#if PG_VERSION_NUM >= 180000
    // Before it spills a transaction, 18 looks it up in the commit log, and discards it unless it is there.
    find_transaction(context, xid_, first_lsn).txn_flags |= RBTXN_IS_COMMITTED;
#endif
    // The server decodes its context's record, whichever reader it is handed.
    context->reader = reader;
}

void ignore_streamed_aborts([[maybe_unused]] LogicalDecodingContext* context) {
#if PG_VERSION_NUM >= 180000
    context->reorder->stream_abort = [](ReorderBuffer*, ReorderBufferTXN*, XLogRecPtr) {};
#endif
}

} // namespace outbox::pg::reorder_buffer
