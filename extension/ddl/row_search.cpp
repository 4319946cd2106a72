// Finds the newest row of a table, for the checks that precede its removal. A query would answer for the
// caller's snapshot, obey row security, and keep its lock.
//
// A command searches twice: all pages before it takes its locks, and under them only the pages that can have
// changed. The second search of a table that is dropped happens in an object access hook, just before it
// goes.
#include <algorithm>
#include <unordered_map>

#include "extension/admin/caller.hpp"
#include "pg/boundary.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/relation.h"
#include "access/sysattr.h"
#include "access/tableam.h"
#include "access/visibilitymap.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_am_d.h"
#include "storage/bufmgr.h"
#include "storage/proc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

struct Finding {
    pg::FullXid rows_below = 0; // every row was written by a transaction with a lower id
    Oid relfilenode = InvalidOid;
    TransactionId snapshot_xmin = InvalidTransactionId;

    // Vacuum cannot mark a page with a later row as all-visible while this backend holds that xmin.
    bool covers_all_visible_pages(Relation table) const {
        return table->rd_rel->relam == HEAP_TABLE_AM_OID && table->rd_rel->relfilenode == relfilenode &&
               TransactionIdIsValid(snapshot_xmin) &&
               TransactionIdPrecedesOrEquals(MyProc->xmin, snapshot_xmin);
    }
};

struct Findings;
Findings* findings = nullptr;

// They end with the transaction.
struct Findings {
    Findings() = default;
    Findings(const Findings&) = delete;
    Findings& operator=(const Findings&) = delete;
    ~Findings() { findings = nullptr; }

    std::unordered_map<Oid, Finding> by_table;
};

// Plain data, because a server error jumps past it.
struct Search {
    Relation table;
    Snapshot snapshot;
    TupleTableSlot* row;
    pg::FullXid next_xid;
    pg::FullXid rows_below = 0;

    void note_row() {
        CHECK_FOR_INTERRUPTS();
        bool is_null = false;
        const Datum xmin = slot_getsysattr(row, MinTransactionIdAttributeNumber, &is_null);
        rows_below = std::max(rows_below, pg::widen(DatumGetTransactionId(xmin), next_xid) + 1);
    }

    void read_all_pages() {
        TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
        while (table_scan_getnextslot(scan, ForwardScanDirection, row))
            note_row();
        table_endscan(scan);
    }

    void read_page(BlockNumber page) {
        ItemPointerData first;
        ItemPointerData last;
        ItemPointerSet(&first, page, FirstOffsetNumber);
        ItemPointerSet(&last, page, MaxOffsetNumber);
        TableScanDesc scan = table_beginscan_tidrange(table, snapshot, &first, &last);
        while (table_scan_getnextslot_tidrange(scan, ForwardScanDirection, row))
            note_row();
        table_endscan(scan);
    }

    void read_unvacuumed_pages() {
        const BlockNumber pages = RelationGetNumberOfBlocks(table);
        ::Buffer map = InvalidBuffer;
        for (BlockNumber page = 0; page < pages; ++page) {
            CHECK_FOR_INTERRUPTS();
            if (!VM_ALL_VISIBLE(table, page, &map))
                read_page(page);
        }
        if (BufferIsValid(map))
            ReleaseBuffer(map);
    }
};

// Brings `finding` up to date with all that has committed.
void search_table(Relation table, Finding& finding) {
    if (table->rd_rel->relkind != RELKIND_RELATION)
        return;
    Search search{table, RegisterSnapshot(GetLatestSnapshot()), table_slot_create(table, nullptr),
                  pg::next_xid()};
    if (finding.covers_all_visible_pages(table)) {
        search.rows_below = finding.rows_below;
        search.read_unvacuumed_pages();
    } else {
        search.read_all_pages();
    }
    finding = {search.rows_below, table->rd_rel->relfilenode, search.snapshot->xmin};
    ExecDropSingleTupleTableSlot(search.row);
    UnregisterSnapshot(search.snapshot);
}

Finding* earlier_finding(Oid table) {
    if (findings == nullptr)
        return nullptr;
    const auto found = findings->by_table.find(table);
    return found != findings->by_table.end() ? &found->second : nullptr;
}

object_access_hook_type next_hook = nullptr;

void search_before_drop(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument) {
    if (next_hook != nullptr)
        next_hook(access, catalog, object, column, argument);
    if (access != OAT_DROP || catalog != RelationRelationId || column != 0)
        return;
    if (Finding* finding = earlier_finding(object))
        pg::entry([&] {
            Relation table = relation_open(object, NoLock);
            search_table(table, *finding);
            relation_close(table, NoLock);
        });
}

Finding& finding_for(Oid table) {
    static bool has_hook = false;
    if (!std::exchange(has_hook, true))
        next_hook = std::exchange(object_access_hook, search_before_drop);
    if (findings == nullptr)
        findings = pg::make_in<Findings>(TopTransactionContext);
    return findings->by_table[table];
}

// Null if the table is gone, and this transaction has not searched it before.
const Finding* search_if_present(Oid oid) {
    if (Relation table = try_relation_open(oid, AccessShareLock)) {
        search_table(table, finding_for(oid));
        relation_close(table, AccessShareLock);
    }
    return earlier_finding(oid);
}

} // namespace
} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_rows_below) {
    outbox::require_superuser(fcinfo);
    const outbox::Finding* finding = outbox::search_if_present(PG_GETARG_OID(0));
    if (finding == nullptr)
        PG_RETURN_NULL();
    PG_RETURN_UINT64(finding->rows_below);
}

// Until ALTER EXTENSION UPDATE, the event triggers of 0.1.0 ask this about a table that is dropped or
// detached.
PG_OUTBOX_FUNCTION(outbox_has_rows_from) {
    outbox::require_superuser(fcinfo);
    const outbox::Finding* finding = outbox::search_if_present(PG_GETARG_OID(0));
    PG_RETURN_BOOL(finding != nullptr && finding->rows_below > DatumGetUInt64(PG_GETARG_DATUM(1)));
}
