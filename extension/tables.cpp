// What the SQL functions need of a user's table, by OID and as it is now. A name can come to mean another
// object, and a query of the catalogs may have an old snapshot.
#include "extension/tables.hpp"

#include "extension/admin/caller.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/tableam.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/typcache.h"
}

namespace outbox {
namespace {

LOCKMODE lock_mode(const char* name) {
    for (LOCKMODE mode = AccessShareLock; mode <= AccessExclusiveLock; ++mode)
        if (strcmp(GetLockmodeName(DEFAULT_LOCKMETHOD, mode), name) == 0)
            return mode;
    elog(ERROR, "unknown lock mode %s", name);
}

bool has_own_rows(Relation table) {
    // Asking a foreign table would run its wrapper.
    if (table->rd_rel->relkind != RELKIND_RELATION)
        return table->rd_rel->relkind == RELKIND_FOREIGN_TABLE;
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    TupleTableSlot* row = table_slot_create(table, nullptr);
    TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
    const bool found = table_scan_getnextslot(scan, ForwardScanDirection, row);
    table_endscan(scan);
    ExecDropSingleTupleTableSlot(row);
    UnregisterSnapshot(snapshot);
    return found;
}

} // namespace

Oid table_owner(Oid table) {
    HeapTuple row = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(table));
    return row != nullptr ? reinterpret_cast<Form_pg_class>(GETSTRUCT(row))->relowner : InvalidOid;
}

} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_table_owner) {
    const Oid owner = outbox::table_owner(PG_GETARG_OID(0));
    if (!OidIsValid(owner))
        PG_RETURN_NULL();
    PG_RETURN_OID(owner);
}

PG_OUTBOX_FUNCTION(outbox_lock_table) {
    const Oid table = PG_GETARG_OID(0);
    const LOCKMODE mode = outbox::lock_mode(text_to_cstring(PG_GETARG_TEXT_PP(1)));
    LockRelationOid(table, mode);
    if (mode != AccessShareLock && !PG_GETARG_BOOL(2) && OidIsValid(outbox::table_owner(table)))
        find_all_inheritors(table, mode, nullptr);
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_has_rows) {
    outbox::require_superuser(fcinfo);
    const List* tables = find_all_inheritors(PG_GETARG_OID(0), NoLock, nullptr);
    bool found = false;
    for (int i = 0; !found && i < list_length(tables); ++i)
        if (Relation table = try_relation_open(list_nth_oid(tables, i), AccessShareLock)) {
            found = outbox::has_own_rows(table);
            relation_close(table, AccessShareLock);
        }
    PG_RETURN_BOOL(found);
}

PG_OUTBOX_FUNCTION(outbox_has_row_equality) {
    // The type cache's verdict on a whole row can outlast a change of its columns.
    TupleDesc row = lookup_rowtype_tupdesc_copy(get_rel_type_id(PG_GETARG_OID(0)), -1);
    for (int i = 0; i < row->natts; ++i) {
        Form_pg_attribute column = TupleDescAttr(row, i);
        if (!column->attisdropped &&
            !OidIsValid(lookup_type_cache(column->atttypid, TYPECACHE_EQ_OPR)->eq_opr))
            PG_RETURN_BOOL(false);
    }
    PG_RETURN_BOOL(true);
}
