// What the SQL functions need of a user's table, by OID and as it is now. A name can come to mean another
// object, and a query of the catalogs may have an old snapshot.
#include "extension/tables.hpp"

#include "pg/guard.hpp"

extern "C" {
#include "access/htup_details.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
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
