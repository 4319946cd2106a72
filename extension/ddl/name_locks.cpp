#include "extension/ddl/name_locks.hpp"

#include "extension/ddl/targets.hpp"
#include "extension/tables.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/htup_details.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_namespace.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
}

namespace outbox {
namespace {

// The server locks a schema with the sub-id 0, so this conflicts with none of its own locks.
void lock_schema_name(Oid schema, LOCKMODE mode) {
    LockDatabaseObject(NamespaceRelationId, schema, 1, mode);
}

void lock_own_schema(const char* name) {
    HeapTuple row = SearchSysCacheCopy1(NAMESPACENAME, CStringGetDatum(name));
    if (row == nullptr)
        return;
    const auto* schema = reinterpret_cast<Form_pg_namespace>(GETSTRUCT(row));
    if (has_privs_of_role(GetUserId(), schema->nspowner))
        lock_schema_name(schema->oid, ExclusiveLock);
}

// With the lock that the command is about to take.
bool lock_own_table(const RangeVar* name) {
    const Oid table = find_table(name);
    const char kind = get_rel_relkind(table);
    if ((kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE) ||
        !has_privs_of_role(GetUserId(), table_owner(table)))
        return false;
    LockRelationOid(table, AccessExclusiveLock);
    return true;
}

} // namespace

void lock_renamed_object(Node* command) {
    if (IsA(command, RenameStmt)) {
        const RenameStmt& rename = *castNode(RenameStmt, command);
        // ALTER INDEX renames a table too.
        if (rename.renameType == OBJECT_TABLE || rename.renameType == OBJECT_INDEX ||
            rename.renameType == OBJECT_COLUMN)
            lock_own_table(rename.relation);
        else if (rename.renameType == OBJECT_SCHEMA)
            lock_own_schema(rename.subname);
    } else if (IsA(command, AlterObjectSchemaStmt)) {
        const AlterObjectSchemaStmt& move = *castNode(AlterObjectSchemaStmt, command);
        if (move.objectType == OBJECT_TABLE && lock_own_table(move.relation))
            lock_schema_name(get_namespace_oid(move.newschema, true), ShareLock);
    }
}

} // namespace outbox

// Keeps a table's schema from being renamed until the transaction ends.
PG_OUTBOX_FUNCTION(outbox_hold_schema_name) {
    outbox::lock_schema_name(get_rel_namespace(PG_GETARG_OID(0)), ShareLock);
    PG_RETURN_VOID();
}
