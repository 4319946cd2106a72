// Whether a table has rows from a transaction on. A query would answer for the caller's snapshot, obey row
// security, and keep its lock.
#include "extension/caller.hpp"
#include "pg/boundary.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/relation.h"
#include "access/sysattr.h"
#include "access/tableam.h"
#include "access/visibilitymap.h"
#include "catalog/pg_am_d.h"
#include "storage/bufmgr.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

// Plain data, because a server error jumps past it.
struct Search {
    Relation table;
    Snapshot snapshot;
    TupleTableSlot* row;
    pg::FullXid horizon;
    pg::FullXid next_xid;

    bool matches() const {
        CHECK_FOR_INTERRUPTS();
        bool is_null = false;
        const Datum xmin = slot_getsysattr(row, MinTransactionIdAttributeNumber, &is_null);
        return pg::widen(DatumGetTransactionId(xmin), next_xid) >= horizon;
    }

    bool in_all_pages() const {
        TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
        bool found = false;
        while (!found && table_scan_getnextslot(scan, ForwardScanDirection, row))
            found = matches();
        table_endscan(scan);
        return found;
    }

    bool in_page(BlockNumber page) const {
        ItemPointerData first;
        ItemPointerData last;
        ItemPointerSet(&first, page, FirstOffsetNumber);
        ItemPointerSet(&last, page, MaxOffsetNumber);
        TableScanDesc scan = table_beginscan_tidrange(table, snapshot, &first, &last);
        bool found = false;
        while (!found && table_scan_getnextslot_tidrange(scan, ForwardScanDirection, row))
            found = matches();
        table_endscan(scan);
        return found;
    }

    bool in_unvacuumed_pages() const {
        const BlockNumber pages = RelationGetNumberOfBlocks(table);
        ::Buffer map = InvalidBuffer;
        bool found = false;
        for (BlockNumber page = 0; page < pages && !found; ++page) {
            CHECK_FOR_INTERRUPTS();
            found = !VM_ALL_VISIBLE(table, page, &map) && in_page(page);
        }
        if (BufferIsValid(map))
            ReleaseBuffer(map);
        return found;
    }
};

} // namespace
} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_has_rows_from) {
    using namespace outbox;
    require_superuser(fcinfo);
    Relation table = try_relation_open(PG_GETARG_OID(0), AccessShareLock);
    if (table == nullptr)
        PG_RETURN_BOOL(false);
    bool found = false;
    if (table->rd_rel->relkind == RELKIND_RELATION) {
        const Search search{table, RegisterSnapshot(GetLatestSnapshot()), table_slot_create(table, nullptr),
                            DatumGetUInt64(PG_GETARG_DATUM(1)), pg::next_xid()};
        const bool skips_vacuumed = PG_GETARG_BOOL(2) && table->rd_rel->relam == HEAP_TABLE_AM_OID;
        found = skips_vacuumed ? search.in_unvacuumed_pages() : search.in_all_pages();
        ExecDropSingleTupleTableSlot(search.row);
        UnregisterSnapshot(search.snapshot);
    }
    relation_close(table, AccessShareLock);
    PG_RETURN_BOOL(found);
}
