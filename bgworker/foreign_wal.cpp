#include "bgworker/foreign_wal.hpp"

#include "pg/compat.hpp"
#include "pg/guard.hpp"
#include "pg/registry.hpp"
#include "pg/settings.hpp"

extern "C" {
#include "access/heapam_xlog.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_class.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

// A top-level transaction's output_plugin_private points to one of these, and so is freed with it.
char has_buffered_toast;
char is_past_skipping;

// The server pairs a speculative insert with its confirmation or removal, so these stay whole.
bool is_plain_change(XLogReaderState* reader) {
    const int action = XLogRecGetInfo(reader) & XLOG_HEAP_OPMASK;
    if (XLogRecGetRmid(reader) != RM_HEAP_ID)
        return XLogRecGetRmid(reader) == RM_HEAP2_ID && action == XLOG_HEAP2_MULTI_INSERT;
    const char* data = XLogRecGetData(reader);
    if (action == XLOG_HEAP_INSERT)
        return (reinterpret_cast<const xl_heap_insert*>(data)->flags & XLH_INSERT_IS_SPECULATIVE) == 0;
    if (action == XLOG_HEAP_DELETE)
        return (reinterpret_cast<const xl_heap_delete*>(data)->flags & XLH_DELETE_IS_SUPER) == 0;
    return action == XLOG_HEAP_UPDATE || action == XLOG_HEAP_HOT_UPDATE;
}

// Enters the record's transaction as decoding would, and returns its top level.
ReorderBufferTXN* enter_transaction(ReorderBuffer* buffer, XLogReaderState* reader) {
    const TransactionId xid = XLogRecGetXid(reader);
    if (TransactionIdIsValid(XLogRecGetTopXid(reader)))
        ReorderBufferAssignChild(buffer, XLogRecGetTopXid(reader), xid, reader->ReadRecPtr);
    ReorderBufferProcessXid(buffer, xid, reader->ReadRecPtr);
    // The server exports no lookup, but remembers its last.
    ReorderBufferTXN* transaction = buffer->by_txn_last_xid == xid ? buffer->by_txn_last_txn : nullptr;
    return transaction != nullptr && transaction->toptxn != nullptr ? transaction->toptxn : transaction;
}

// The catalogs as of the record being read. An error leaves the transaction for the relay to abort.
class HistoricCatalogs {
public:
    HistoricCatalogs(SnapBuild* builder, TransactionId xid) {
        pg::call([&] {
            StartTransactionCommand();
            SetupHistoricSnapshot(pg::builder_snapshot(builder, xid), nullptr);
        });
    }
    HistoricCatalogs(const HistoricCatalogs&) = delete;
    HistoricCatalogs& operator=(const HistoricCatalogs&) = delete;
    ~HistoricCatalogs() { TeardownHistoricSnapshot(false); }
};

} // namespace

bool ForeignWal::skip(LogicalDecodingContext* context) {
    XLogReaderState* reader = context->reader;
    if (!is_plain_change(reader) || !TransactionIdIsValid(XLogRecGetXid(reader)))
        return false;
    const pg::RelationFile file = pg::changed_file(reader);
    if (file.database != MyDatabaseId)
        return false;
    ReorderBufferTXN* transaction = enter_transaction(context->reorder, reader);
    // The builder's snapshot shows nothing of what a transaction has itself done to the catalogs.
    if (transaction == nullptr || rbtxn_has_catalog_changes(transaction) ||
        transaction->output_plugin_private == &is_past_skipping)
        return false;

    switch (holder_of_file(context, file.tablespace, file.number)) {
    case Holder::foreign:
        // The transaction's snapshot holds back the slot's catalog_xmin.
        SnapBuildProcessChange(context->snapshot_builder, XLogRecGetXid(reader), reader->ReadRecPtr);
        return true;
    case Holder::outbox_toast:
        transaction->output_plugin_private = &has_buffered_toast;
        break;
    case Holder::unknown:
        // It may have been a TOAST chunk, which only its row takes out of the buffer.
        transaction->output_plugin_private = &is_past_skipping;
        break;
    case Holder::outbox:
        break;
    }
    return false;
}

void ForeignWal::note_catalog_change(ReorderBuffer* buffer) {
    holders_.clear();
    // DETACH CONCURRENTLY can make a table foreign between a row's TOAST chunks and the row.
    const dlist_node* end = &buffer->toplevel_by_lsn.head;
    for (dlist_node* node = end->next; node != nullptr && node != end; node = node->next) {
        auto* transaction = reinterpret_cast<ReorderBufferTXN*>(reinterpret_cast<char*>(node) -
                                                                offsetof(ReorderBufferTXN, node));
        if (transaction->output_plugin_private == &has_buffered_toast)
            transaction->output_plugin_private = &is_past_skipping;
    }
}

ForeignWal::Holder ForeignWal::holder_of_file(LogicalDecodingContext* context, Oid tablespace, Oid number) {
    if (!pg::settings::skip_foreign_wal)
        return Holder::unknown;
    const std::uint64_t key = (static_cast<std::uint64_t>(tablespace) << 32) | number;
    if (const auto known = holders_.find(key); known != holders_.end())
        return known->second;

    // A restart reads again WAL that is confirmed, and vacuum may have removed the catalog rows of its time.
    if (SnapBuildCurrentState(context->snapshot_builder) != SNAPBUILD_CONSISTENT ||
        !TransactionIdIsValid(oldest_running_) ||
        TransactionIdPrecedes(oldest_running_, MyReplicationSlot->data.catalog_xmin))
        return Holder::unknown;

    MemoryContext outer = CurrentMemoryContext;
    Holder holder = Holder::unknown;
    {
        const HistoricCatalogs catalogs(context->snapshot_builder, XLogRecGetXid(context->reader));
        holder = look_up(tablespace, number);
    }
    AbortCurrentTransaction();
    MemoryContextSwitchTo(outer);
    return holders_[key] = holder;
}

ForeignWal::Holder ForeignWal::look_up(Oid tablespace, Oid number) {
    Oid table = InvalidOid;
    const Oid relation = pg::call([&] {
        const Oid found = pg::relation_of_file(tablespace, number);
        int32 column = 0;
        if (!OidIsValid(found) || get_rel_relkind(found) != RELKIND_TOASTVALUE)
            table = found;
        else // Despite its name, this finds what any relation depends on.
            sequenceIsOwned(found, DEPENDENCY_INTERNAL, &table, &column);
        return found;
    });
    const Oid registry = pg::find_registry();
    if (!OidIsValid(table) || !OidIsValid(registry))
        return Holder::unknown;
    if (!pg::find_registration(registry, table))
        return Holder::foreign;
    return table == relation ? Holder::outbox : Holder::outbox_toast;
}

} // namespace outbox
