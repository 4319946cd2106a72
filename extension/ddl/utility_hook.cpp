// Commands that fire no event trigger, or none on the table that they name.
#include "extension/ddl/utility_hook.hpp"

#include "extension/ddl/own_sql.hpp"
#include "extension/hooks.hpp"
#include "extension/tables.hpp"
#include "pg/catalog/extension_version.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/heap.h"
#include "catalog/namespace.h"
#include "tcop/utility.h"
}

namespace outbox {
namespace {

ProcessUtility_hook_type next_hook = nullptr;

// The first value that one of the extension's functions returns. Null where the extension is not installed.
const char* ask_extension(const char* call) {
    const Oid registry = pg::find_registry();
    if (!OidIsValid(registry))
        return nullptr;
    CommandCounterIncrement();
    const List* values = call_own(table_owner(registry), call);
    return values != NIL ? static_cast<const char*>(linitial(values)) : nullptr;
}

// Until ALTER EXTENSION UPDATE, these two functions have the names that 0.1.0 gave them.
const char* privilege_gaps() {
    return ask_extension(pg::extension_version() == "0.1.0" ? "_gaps_in_rights()" : "_privilege_gaps()");
}

void check_privileges(const char* known_gaps) {
    ask_extension(psprintf("%s(%s)",
                           pg::extension_version() == "0.1.0" ? "_check_rights" : "_check_privileges",
                           quote_literal_cstr(known_gaps)));
}

// The tables that the command names, and with CASCADE those that refer to them.
List* truncated_tables(const TruncateStmt& truncate) {
    List* tables = NIL;
    for (int i = 0; i < list_length(truncate.relations); ++i)
        if (const Oid table = RangeVarGetRelid(list_nth_node(RangeVar, truncate.relations, i), NoLock, true))
            tables = lappend_oid(tables, table);
    for (int known = 0; truncate.behavior == DROP_CASCADE && known < list_length(tables);) {
        known = list_length(tables);
        tables = list_concat_unique_oid(tables, heap_truncate_find_FKs(tables));
    }
    return tables;
}

void process_utility(PlannedStmt* plan, const char* text, bool read_only_tree, ProcessUtilityContext context,
                     ParamListInfo parameters, QueryEnvironment* environment, DestReceiver* destination,
                     QueryCompletion* completion) {
    // A command that commits can take its own parse tree with it.
    Node* command = plan->utilityStmt;
    const bool takes_privileges =
        IsA(command, ReassignOwnedStmt) ||
        (IsA(command, GrantRoleStmt) && !castNode(GrantRoleStmt, command)->is_grant);
    const bool reassigns = IsA(command, ReassignOwnedStmt);
    const char* known_gaps = nullptr;
    if (IsA(command, TruncateStmt) && !XactReadOnly)
        pg::entry([&] { guard_truncate(truncated_tables(*castNode(TruncateStmt, command))); });
    if (takes_privileges)
        pg::entry([&] { known_gaps = privilege_gaps(); });
    (next_hook != nullptr ? next_hook : standard_ProcessUtility)(
        plan, text, read_only_tree, context, parameters, environment, destination, completion);
    if (known_gaps != nullptr)
        pg::entry([&] { check_privileges(known_gaps); });
    if (reassigns)
        pg::entry([] { ask_extension("_review_coverage()"); });
}

} // namespace

void guard_truncate(const List* tables) {
    if (pg::extension_is_current())
        ask_extension(psprintf("_before_truncate(%s, '%u')", oid_array(tables), GetUserId()));
}

void install_utility_hook() {
    next_hook = std::exchange(ProcessUtility_hook, process_utility);
}

} // namespace outbox
