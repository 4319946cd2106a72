// What only a command's parse tree can tell is handed to the SQL functions that watch over DDL.
#include "extension/caller.hpp"

#include "pg/extension_version.hpp"
#include "pg/run_as.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/namespace.h"
#include "commands/event_trigger.h"
#include "executor/spi.h"
#include "parser/parse_func.h"
#include "utils/acl.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

// The calls to make, with names resolved as the command's user sees them.
class Calls {
public:
    void add(const char* call) { calls_ = lappend(calls_, psprintf("SELECT outbox.%s", call)); }

    void run_as(Oid role) const {
        if (calls_ == NIL)
            return;
        pg::run_trusted_as(role, [&] {
            SPI_connect();
            for (int i = 0; i < list_length(calls_); ++i)
                SPI_execute(static_cast<const char*>(list_nth(calls_, i)), false, 0);
            SPI_finish();
        });
    }

private:
    List* calls_ = NIL;
};

Oid find_table(const RangeVar* name) {
    return RangeVarGetRelid(name, NoLock, true);
}

void add_drop(Calls& calls, const char* kind, Oid object) {
    if (OidIsValid(object))
        calls.add(psprintf("_before_drop('%s', '%u', '%u')", kind, object, GetUserId()));
}

void add_detach(Calls& calls, Oid parent, const PartitionCmd& detach) {
    calls.add(psprintf("_before_detach('%u', '%u', %s, '%u')", parent, find_table(detach.name),
                       detach.concurrent ? "true" : "false", GetUserId()));
}

void inspect(Calls& calls, const DropStmt& drop) {
    for (int i = 0; i < list_length(drop.objects); ++i) {
        void* name = list_nth(drop.objects, i);
        if (drop.removeType == OBJECT_TABLE)
            add_drop(calls, "table", find_table(makeRangeVarFromNameList(static_cast<List*>(name))));
        else if (drop.removeType == OBJECT_SCHEMA && drop.behavior == DROP_CASCADE)
            add_drop(calls, "schema", get_namespace_oid(strVal(name), true));
        else if (drop.removeType == OBJECT_EXTENSION && strcmp(strVal(name), "pg_outbox") == 0)
            calls.add(psprintf("_before_extension_drop('%u')", GetUserId()));
        else if (drop.removeType == OBJECT_FUNCTION || drop.removeType == OBJECT_ROUTINE)
            calls.add(psprintf("_before_function_drop('%u')",
                               LookupFuncWithArgs(drop.removeType, castNode(ObjectWithArgs, name), true)));
    }
}

void inspect(Calls& calls, const DropOwnedStmt& drop) {
    for (int i = 0; i < list_length(drop.roles); ++i)
        add_drop(calls, "owner", get_rolespec_oid(list_nth_node(RoleSpec, drop.roles, i), true));
}

void inspect(Calls& calls, const AlterTableStmt& alter) {
    for (int i = 0; i < list_length(alter.cmds); ++i) {
        const AlterTableCmd& command = *list_nth_node(AlterTableCmd, alter.cmds, i);
        if (command.subtype == AT_DropColumn || command.subtype == AT_AlterColumnType)
            calls.add(psprintf("_before_column_change('%u', %s, '%u')", find_table(alter.relation),
                               quote_literal_cstr(command.name), GetUserId()));
        else if (command.subtype == AT_DetachPartition)
            add_detach(calls, find_table(alter.relation), *castNode(PartitionCmd, command.def));
    }
}

void inspect_before(Calls& calls, const RenameStmt& rename) {
    if (rename.renameType == OBJECT_TRIGGER)
        calls.add(psprintf("_before_trigger_rename('%u', %s)", find_table(rename.relation),
                           quote_literal_cstr(rename.subname)));
}

void inspect_after(Calls& calls, const RenameStmt& rename) {
    if (rename.renameType == OBJECT_COLUMN || rename.renameType == OBJECT_ATTRIBUTE)
        calls.add(psprintf("_after_column_rename(%s, %s)", quote_literal_cstr(rename.subname),
                           quote_literal_cstr(rename.newname)));
}

bool disables_triggers(AlterTableType type) {
    return type == AT_DisableTrig || type == AT_DisableTrigAll || type == AT_DisableTrigUser ||
           type == AT_EnableReplicaTrig;
}

void inspect_after(Calls& calls, const AlterTableStmt& alter) {
    for (int i = 0; i < list_length(alter.cmds); ++i) {
        const AlterTableType type = list_nth_node(AlterTableCmd, alter.cmds, i)->subtype;
        if (type == AT_ChangeOwner)
            calls.add(psprintf("_after_owner_change('%u')", find_table(alter.relation)));
        else if (type == AT_DetachPartition || type == AT_DetachPartitionFinalize)
            calls.add("_after_detach()");
        else if (disables_triggers(type) && pg::extension_is_current())
            calls.add(psprintf("_require_keeping_trigger('%u')", find_table(alter.relation)));
    }
}

// A read-only query, and the STABLE functions that it calls, use the active snapshot.
void check_latest(const char* call) {
    CommandCounterIncrement();
    PushActiveSnapshot(GetLatestSnapshot());
    SPI_connect();
    SPI_execute(psprintf("SELECT outbox.%s", call), true, 0);
    SPI_finish();
    PopActiveSnapshot();
}

Node* command_of(FunctionCallInfo fcinfo) {
    if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
        elog(ERROR, "function must be called as an event trigger");
    return reinterpret_cast<EventTriggerData*>(fcinfo->context)->parsetree;
}

} // namespace
} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_before_ddl) {
    using namespace outbox;
    Node* command = command_of(fcinfo);
    Calls calls;
    if (IsA(command, DropStmt))
        inspect(calls, *castNode(DropStmt, command));
    else if (IsA(command, DropOwnedStmt))
        inspect(calls, *castNode(DropOwnedStmt, command));
    else if (IsA(command, AlterTableStmt))
        inspect(calls, *castNode(AlterTableStmt, command));
    else if (IsA(command, RenameStmt))
        inspect_before(calls, *castNode(RenameStmt, command));
    calls.run_as(function_owner(fcinfo->flinfo->fn_oid));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_after_alter) {
    using namespace outbox;
    Node* command = command_of(fcinfo);
    Calls calls;
    if (IsA(command, RenameStmt))
        inspect_after(calls, *castNode(RenameStmt, command));
    else if (IsA(command, AlterTableStmt))
        inspect_after(calls, *castNode(AlterTableStmt, command));
    calls.run_as(function_owner(fcinfo->flinfo->fn_oid));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_guard_triggers) {
    using namespace outbox;
    const char* call = psprintf("_check_triggers('%u')", GetUserId());
    pg::run_trusted_as(function_owner(fcinfo->flinfo->fn_oid), [&] { check_latest(call); });
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_check_latest) {
    outbox::require_superuser(fcinfo);
    outbox::check_latest(text_to_cstring(PG_GETARG_TEXT_PP(0)));
    PG_RETURN_VOID();
}
