#include "bgworker/slot/inherited_slot.hpp"

#include <set>

#include "bgworker/wal/wal_reader.hpp"
#include "pg/compat.hpp"
#include "pg/query.hpp"

extern "C" {
#include "access/heapam_xlog.h"
#include "access/nbtxlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "catalog/pg_control.h"
#include "replication/decode.h"
#include "utils/inval.h"
}

namespace outbox::slot {
namespace {

constexpr const char* lacks_wal = "needs WAL that this server does not have";
constexpr const char* lacks_rows = "needs catalog rows that the former primary has removed";

// A rewrite logs no removal of rows, but sets relfrozenxid to the horizon that it used.
bool has_catalog_frozen_past(TransactionId xmin) {
    return !pg::query("SELECT FROM pg_class WHERE relkind = 'r' AND oid < $2::oid "
                      "AND age(relfrozenxid) < age($1::xid)",
                      {xmin, FirstUnpinnedObjectId})
                .empty();
}

// Inside pg::call(), like check_snapshot().
bool read_record(XLogReaderState* reader) {
    CHECK_FOR_INTERRUPTS();
    char* problem = nullptr;
    return XLogReadRecord(reader, &problem) != nullptr;
}

const char* check_snapshot(LogicalDecodingContext* context, XLogRecPtr settled_to) {
    XLogBeginRead(context->reader, MyReplicationSlot->data.restart_lsn);
    while (!DecodingContextReady(context) && context->reader->EndRecPtr < settled_to) {
        if (!read_record(context->reader))
            return lacks_wal;
        LogicalDecodingProcessRecord(context, context->reader);
    }
    return DecodingContextReady(context) ? nullptr : "was copied too shortly before a failover";
}

#if PG_VERSION_NUM >= 160000

// A standby invalidates a slot when it replays the removal of rows that the slot needs.
const char* check_catalogs(XLogReaderState* /*reader*/, TransactionId /*xmin*/) {
    return nullptr;
}

#else

// The latest transaction whose deleted rows, or their index entries, the record removes.
TransactionId latest_removed(XLogReaderState* reader) {
    const uint8 info = XLogRecGetInfo(reader) & ~XLR_INFO_MASK;
    if (XLogRecGetRmid(reader) == RM_HEAP2_ID && (info & XLOG_HEAP_OPMASK) == XLOG_HEAP2_PRUNE)
        return reinterpret_cast<const xl_heap_prune*>(XLogRecGetData(reader))->latestRemovedXid;
    if (XLogRecGetRmid(reader) == RM_BTREE_ID && info == XLOG_BTREE_DELETE)
        return reinterpret_cast<const xl_btree_delete*>(XLogRecGetData(reader))->latestRemovedXid;
    return InvalidTransactionId;
}

bool ends_logical_wal(XLogReaderState* reader) {
    return XLogRecGetRmid(reader) == RM_XLOG_ID &&
           (XLogRecGetInfo(reader) & ~XLR_INFO_MASK) == XLOG_PARAMETER_CHANGE &&
           reinterpret_cast<const xl_parameter_change*>(XLogRecGetData(reader))->wal_level <
               WAL_LEVEL_LOGICAL;
}

// A standby of 15 replays such removals without a look at its slots, so they are searched for in the WAL.
const char* check_catalogs(XLogReaderState* reader, TransactionId xmin) {
    std::set<std::pair<Oid, Oid>> catalogs; // by database and relfilenode
    for (const pg::Row& row :
         pg::query("SELECT relisshared, pg_relation_filenode(oid) AS number FROM pg_class "
                   "WHERE oid < $1::oid OR oid = 'outbox._outboxes'::regclass",
                   {FirstUnpinnedObjectId})) {
        catalogs.emplace(row["relisshared"].flag() ? InvalidOid : MyDatabaseId, row["number"].number());
    }
    return pg::call([&]() -> const char* {
        // The flushed WAL may end inside a record, and the replayed WAL does not. Since then the slot is
        // heeded.
        const XLogRecPtr end = GetXLogReplayRecPtr(nullptr);
        for (XLogBeginRead(reader, MyReplicationSlot->data.restart_lsn); reader->EndRecPtr < end;) {
            if (!read_record(reader) || ends_logical_wal(reader))
                return lacks_wal;
            const TransactionId removed = latest_removed(reader);
            if (!TransactionIdIsNormal(removed) || TransactionIdPrecedes(removed, xmin))
                continue;
            const pg::RelationLocator changed = pg::changed_relation(reader);
            if (catalogs.contains({changed.database, changed.relfilenode}))
                return lacks_rows;
        }
        return nullptr;
    });
}

#endif

const char* examine(XLogRecPtr settled_to, TransactionId xmin) {
    LogicalDecodingContext* context = pg::call([] {
        XLogReaderRoutine routine = blocking_wal_routine();
        return CreateDecodingContext(InvalidXLogRecPtr, NIL, true, &routine, nullptr, nullptr, nullptr);
    });
    const char* flaw = pg::call([&] { return check_snapshot(context, settled_to); });
    pg::call(InvalidateSystemCaches);
    if (flaw == nullptr)
        flaw = has_catalog_frozen_past(xmin) ? lacks_rows : check_catalogs(context->reader, xmin);
    pg::call([&] { FreeDecodingContext(context); });
    return flaw;
}

} // namespace

std::optional<std::string> examine_if_inherited(const std::string& name) {
    std::vector<pg::Row> rows;
    worker::transaction([&] {
        rows = pg::query("SELECT settled_to - '0/0' AS settled_to, catalog_xmin FROM outbox._inherited_slots "
                         "WHERE slot_name = $1",
                         {name});
    });
    if (rows.empty())
        return std::nullopt;

    const char* flaw = nullptr;
    pg::call([&] { pg::acquire_slot(name.c_str()); });
    try {
        worker::transaction([&] {
            flaw = examine(rows.front()["settled_to"].number(),
                           static_cast<TransactionId>(rows.front()["catalog_xmin"].number()));
        });
    } catch (const pg::ServerError& error) {
        if (error.data()->sqlerrcode != ERRCODE_UNDEFINED_FILE)
            throw;
        worker::recover();
        flaw = lacks_wal;
    }
    pg::call(ReplicationSlotRelease);
    return flaw != nullptr ? std::optional<std::string>(flaw) : std::nullopt;
}

} // namespace outbox::slot
