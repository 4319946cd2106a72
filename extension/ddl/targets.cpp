#include "extension/ddl/targets.hpp"

#include "extension/ddl/own_sql.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "parser/parse_func.h"
#include "tcop/deparse_utility.h"
#include "utils/array.h"
#include "utils/lsyscache.h"
}

namespace outbox {
namespace {

// A name that means nothing is left out, and the command itself reports it.
struct NamedObjects {
    List* tables = NIL;
    List* functions = NIL;
    List* schemas = NIL;

    void add_table(const RangeVar* name) { add(tables, find_table(name)); }
    void add_schema(const char* name) { add(schemas, get_namespace_oid(name, true)); }

    // `name` is as DROP, GRANT and ALTER ... OWNER hold it.
    void add(ObjectType type, void* name) {
        if (type == OBJECT_TABLE)
            add_table(IsA(name, RangeVar) ? castNode(RangeVar, name)
                                          : makeRangeVarFromNameList(castNode(List, name)));
        else if (type == OBJECT_INDEX)
            add(tables, IndexGetRelation(find_table(makeRangeVarFromNameList(castNode(List, name))), true));
        else if (type == OBJECT_SCHEMA)
            add_schema(strVal(name));
        else if (type == OBJECT_FUNCTION || type == OBJECT_ROUTINE || type == OBJECT_AGGREGATE)
            add(functions, LookupFuncWithArgs(type, castNode(ObjectWithArgs, name), true));
    }

    void add_all(ObjectType type, const List* names) {
        for (int i = 0; i < list_length(names); ++i)
            add(type, list_nth(names, i));
    }

    static void add(List*& objects, Oid object) {
        if (OidIsValid(object))
            objects = lappend_oid(objects, object);
    }
};

// Only for the commands that have a check at their start.
NamedObjects named_objects(Node* command) {
    NamedObjects named;
    if (IsA(command, AlterTableStmt)) {
        named.add_table(castNode(AlterTableStmt, command)->relation);
    } else if (IsA(command, DropStmt)) {
        named.add_all(castNode(DropStmt, command)->removeType, castNode(DropStmt, command)->objects);
    } else if (IsA(command, RenameStmt)) {
        const RenameStmt& rename = *castNode(RenameStmt, command);
        if (rename.renameType == OBJECT_SCHEMA)
            named.add_schema(rename.subname);
        else if (rename.relation != nullptr)
            named.add_table(rename.relation);
    } else if (IsA(command, AlterObjectSchemaStmt) &&
               castNode(AlterObjectSchemaStmt, command)->relation != nullptr) {
        named.add_table(castNode(AlterObjectSchemaStmt, command)->relation);
    } else if (IsA(command, AlterOwnerStmt)) {
        named.add(castNode(AlterOwnerStmt, command)->objectType, castNode(AlterOwnerStmt, command)->object);
    } else if (IsA(command, GrantStmt) && !castNode(GrantStmt, command)->is_grant) {
        const GrantStmt& revoke = *castNode(GrantStmt, command);
        named.add_all(revoke.targtype == ACL_TARGET_ALL_IN_SCHEMA ? OBJECT_SCHEMA : revoke.objtype,
                      revoke.objects);
    }
    return named;
}

bool drops_extension(Node* command) {
    return IsA(command, DropStmt) && castNode(DropStmt, command)->removeType == OBJECT_EXTENSION &&
           list_member(castNode(DropStmt, command)->objects, makeString(pstrdup("pg_outbox")));
}

// Privileges and policies are each table's own. Other DDL may go on to partitions and inheritance children.
const char* reaches_descendants(Node* command) {
    const bool stays =
        IsA(command, GrantStmt) || IsA(command, CreatePolicyStmt) || IsA(command, AlterPolicyStmt);
    return stays ? "false" : "true";
}

const char* ask(Oid owner, const char* call) {
    return static_cast<const char*>(linitial(call_own_with_latest_snapshot(owner, call)));
}

bool is_true(const char* answer) {
    return strcmp(answer, "t") == 0;
}

} // namespace

Oid find_table(const RangeVar* name) {
    return RangeVarGetRelid(name, NoLock, true);
}

const AlterTableCmd* find_subcommand(Node* command, AlterTableType type) {
    const List* subcommands = IsA(command, AlterTableStmt) ? castNode(AlterTableStmt, command)->cmds : NIL;
    for (int i = 0; i < list_length(subcommands); ++i)
        if (list_nth_node(AlterTableCmd, subcommands, i)->subtype == type)
            return list_nth_node(AlterTableCmd, subcommands, i);
    return nullptr;
}

bool names_concern_extension(Node* command, Oid owner) {
    // DROP OWNED names no object, and revokes privileges on any.
    if (IsA(command, DropOwnedStmt) || drops_extension(command))
        return true;
    // It has no check at its start, and the parent may have thousands of partitions to look at.
    if (find_subcommand(command, AT_AttachPartition) != nullptr)
        return false;
    const NamedObjects named = named_objects(command);
    if (named.tables == NIL && named.functions == NIL && named.schemas == NIL)
        return false;
    const char* call =
        psprintf("_uses_any(%s, %s, %s, %s)", oid_array(named.tables), oid_array(named.functions),
                 oid_array(named.schemas), reaches_descendants(command));
    return is_true(ask(owner, call));
}

const char* named_tables(Node* command) {
    const NamedObjects named = named_objects(command);
    return named.tables != NIL ? oid_array(named.tables) : "NULL";
}

Oid attached_partition(Node* command) {
    const AlterTableCmd* attach = find_subcommand(command, AT_AttachPartition);
    if (attach == nullptr)
        return InvalidOid;
    // The server reports only the parent. If a schema was renamed meanwhile, the names may mean other tables
    // now, and then the whole parent is checked.
    const Oid partition = find_table(castNode(PartitionCmd, attach->def)->name);
    const bool is_attached =
        get_rel_relispartition(partition) &&
        get_partition_parent(partition, true) == find_table(castNode(AlterTableStmt, command)->relation);
    return is_attached ? partition : InvalidOid;
}

const char* touched_tables(Node* command, Oid owner) {
    // What a command drops is for the trigger on sql_drop.
    if (IsA(command, DropStmt) || IsA(command, DropOwnedStmt))
        return nullptr;
    return ask(owner, psprintf("_touched_tables('%u', %s)", attached_partition(command),
                               reaches_descendants(command)));
}

bool drop_concerns_extension(Oid owner) {
    return is_true(ask(owner, "_uses_dropped()"));
}

bool rewrite_concerns_extension(Oid owner) {
    return is_true(ask(owner, "_uses_rewritten()"));
}

} // namespace outbox

// pg_event_trigger_ddl_commands() gives no object for a GRANT or a REVOKE, but the collected command has
// them.
PG_OUTBOX_FUNCTION(outbox_granted_objects) {
    const auto& command = *reinterpret_cast<const CollectedCommand*>(PG_GETARG_POINTER(0));
    const List* objects = command.type == SCT_Grant ? command.d.grant.istmt->objects : NIL;
    ArrayBuildState* oids = initArrayResult(OIDOID, CurrentMemoryContext, false);
    for (int i = 0; i < list_length(objects); ++i)
        accumArrayResult(oids, ObjectIdGetDatum(list_nth_oid(objects, i)), false, OIDOID,
                         CurrentMemoryContext);
    return makeArrayResult(oids, CurrentMemoryContext);
}
