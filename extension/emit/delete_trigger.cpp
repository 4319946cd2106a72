// The trigger that copies an outbox's deleted rows aside, for the streams that may yet have to read them. An
// application may insert an event and delete it in the same transaction. The WAL has that event, but a stream
// that is catching up, or that loses its slot, reads the table instead. See control/catchup/deleted_rows.sql.
//
// Those streams are the table's "readers". They are looked up at a transaction's first delete from the table,
// and again before it commits. If a stream was created in between, the deleted rows are fetched from their
// pages. Nothing can have pruned them, since their deleter is still running.
#include <algorithm>
#include <map>

#include "extension/configuration.hpp"
#include "extension/ddl/utility_hook.hpp"
#include "extension/tables.hpp"
#include "pg/catalog/deleted_rows.hpp"
#include "pg/catalog/extension_version.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/compat.hpp"
#include "pg/run_as.hpp"
#include "pg/settings.hpp"
#include "pg/shared_state.hpp"

extern "C" {
#include "access/heapam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "storage/bufmgr.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

// A row of outbox._row_readers.
struct Reader {
    std::string slot_name;
    pg::FullXid needed_from;
};

// What the transaction has deleted from one table.
struct Deletes {
    std::vector<Reader> readers;
    Oid relfilenode = InvalidOid;
    BlockNumber first_page = InvalidBlockNumber;
    BlockNumber last_page = 0;
};

struct Transaction;
Transaction* transaction = nullptr;

// It ends with the transaction.
struct Transaction {
    Transaction() = default;
    Transaction(const Transaction&) = delete;
    Transaction& operator=(const Transaction&) = delete;
    ~Transaction() { transaction = nullptr; }

    std::map<Oid, Deletes> deletes; // by table
};

template <typename Body>
void with_own_sql(Body body) {
    pg::run_trusted_as(table_owner(pg::find_registry()), [&] {
        SPI_connect();
        body();
        SPI_finish();
    });
}

// Finds the table's readers under the latest snapshot. "None" is the usual answer, and is cached until the
// configuration changes.
void find_readers(Oid table, std::vector<Reader>& readers) {
    bool* has_none = cached(table, "", [&] {
        cache_depends_on(table, pg::find_registry());
        return static_cast<bool*>(palloc0(sizeof(bool)));
    });
    if (*has_none)
        return;
    with_own_sql([&] {
        PushActiveSnapshot(GetLatestSnapshot());
        SPI_execute(psprintf("SELECT * FROM outbox._row_readers_of('%u')", table), true, 0);
        PopActiveSnapshot();
        for (uint64 i = 0; i < SPI_processed; ++i) {
            bool is_null = false;
            const char* slot_name = SPI_getvalue(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 1);
            const Datum needed_from =
                SPI_getbinval(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 2, &is_null);
            readers.push_back({slot_name, DatumGetUInt64(needed_from)});
        }
    });
    *has_none = readers.empty();
}

void keep(Relation table, HeapTuple row, const std::vector<Reader>& readers) {
    for (const Reader& reader : readers)
        if (pg::raw_xmin(row->t_data, pg::next_xid()) >= reader.needed_from)
            with_own_sql([&] { pg::store_deleted_row(table, row, reader.slot_name.c_str()); });
}

// Whether this transaction has deleted the row, or moved it to another partition. A row that it has only
// updated or locked does not count. The page must be locked.
bool is_own_delete(HeapTuple row) {
    HeapTupleHeader header = row->t_data;
    return (header->t_infomask & HEAP_XMAX_INVALID) == 0 && !HEAP_XMAX_IS_LOCKED_ONLY(header->t_infomask) &&
           TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetUpdateXid(header)) &&
           (ItemPointerEquals(&row->t_self, &header->t_ctid) ||
            HeapTupleHeaderIndicatesMovedPartitions(header));
}

void keep_earlier_deletes(Relation table, const Deletes& deletes, const std::vector<Reader>& readers) {
    // A transaction that clears out old rows and then creates a stream does not mean them to be sent.
    const bool has_configured = pg::holds_lock(
        get_relname_relid("_configuration", get_namespace_oid("outbox", false)), RowExclusiveLock);
    TableScanDesc scan = table_beginscan_strat(table, SnapshotAny, 0, nullptr, true, false);
    heap_setscanlimits(scan, deletes.first_page, deletes.last_page - deletes.first_page + 1);
    while (HeapTuple row = heap_getnext(scan, ForwardScanDirection)) {
        const ::Buffer page = reinterpret_cast<HeapScanDesc>(scan)->rs_cbuf;
        LockBuffer(page, BUFFER_LOCK_SHARE);
        const bool is_wanted =
            is_own_delete(row) &&
            (!has_configured || TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(row->t_data)));
        LockBuffer(page, BUFFER_LOCK_UNLOCK);
        if (is_wanted)
            keep(table, row, readers);
    }
    table_endscan(scan);
}

// Copies the rows that this transaction has deleted from the table, for the readers that have appeared since
// its first delete, or that now need older rows.
void serve_new_readers(Oid oid, const Deletes& deletes) {
    std::vector<Reader> readers;
    pg::call([&] { find_readers(oid, readers); });
    std::erase_if(readers, [&](const Reader& reader) {
        return std::ranges::any_of(deletes.readers, [&](const Reader& known) {
            return known.slot_name == reader.slot_name && known.needed_from <= reader.needed_from;
        });
    });
    if (readers.empty())
        return;
    pg::call([&] {
        Relation table = try_table_open(oid, AccessShareLock);
        if (table == nullptr)
            return;
        // A rollback to a savepoint frees the table for vacuum, which may have cut those pages off.
        if (table->rd_rel->relfilenode == deletes.relfilenode &&
            deletes.first_page < RelationGetNumberOfBlocks(table))
            keep_earlier_deletes(table, deletes, readers);
        table_close(table, NoLock);
    });
}

void before_commit(XactEvent event, void* /*argument*/) {
    if (transaction == nullptr || (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE))
        return;
    pg::entry([] {
        AcceptInvalidationMessages();
        // The transaction may have dropped the extension.
        if (!pg::extension_is_current())
            return;
        PushActiveSnapshot(GetTransactionSnapshot());
        // A transaction may turn read-only after it has written. An abort resets this by itself.
        const bool was_read_only = std::exchange(XactReadOnly, false);
        for (const auto& [table, deletes] : transaction->deletes)
            serve_new_readers(table, deletes);
        XactReadOnly = was_read_only;
        PopActiveSnapshot();
    });
}

Deletes& deletes_from(Relation table) {
    // Here, because the library need not be preloaded.
    static bool is_registered = false;
    if (!std::exchange(is_registered, true))
        RegisterXactCallback(before_commit, nullptr);
    if (transaction == nullptr)
        transaction = pg::make_in<Transaction>(TopTransactionContext);

    Deletes& deletes = transaction->deletes[RelationGetRelid(table)];
    if (deletes.relfilenode != table->rd_rel->relfilenode) {
        deletes = {};
        find_readers(RelationGetRelid(table), deletes.readers);
        deletes.relfilenode = table->rd_rel->relfilenode;
    }
    return deletes;
}

} // namespace
} // namespace outbox

// Anyone may attach this, as adding a partition requires. Only an outbox has readers.
PG_OUTBOX_FUNCTION(outbox_keep_deleted_row) {
    using namespace outbox;
    const auto* change =
        CALLED_AS_TRIGGER(fcinfo) ? reinterpret_cast<const TriggerData*>(fcinfo->context) : nullptr;
    if (change != nullptr && TRIGGER_FIRED_BY_TRUNCATE(change->tg_event) &&
        TRIGGER_FIRED_BEFORE(change->tg_event)) {
        // A hook does this before the command takes its locks, but misses the statement that loads the
        // library.
        if (!pg::shared::is_available())
            guard_truncate(list_make1_oid(RelationGetRelid(change->tg_relation)));
        return PointerGetDatum(nullptr);
    }
    if (change == nullptr || !TRIGGER_FIRED_AFTER(change->tg_event) ||
        !TRIGGER_FIRED_FOR_ROW(change->tg_event) || !TRIGGER_FIRED_BY_DELETE(change->tg_event))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("keep_deleted_row() must be called by an AFTER DELETE row trigger"),
                errhint("Each outbox is given that trigger."));
    if (pg::settings::allow_data_loss || change->tg_relation->rd_tableam != GetHeapamTableAmRoutine())
        return PointerGetDatum(nullptr);

    Deletes& deletes = deletes_from(change->tg_relation);
    const BlockNumber page = ItemPointerGetBlockNumber(&change->tg_trigtuple->t_self);
    deletes.first_page = std::min(deletes.first_page, page);
    deletes.last_page = std::max(deletes.last_page, page);
    keep(change->tg_relation, change->tg_trigtuple, deletes.readers);
    return PointerGetDatum(nullptr);
}
