// Commands that fire no event trigger, or none on the table that they name.
#include "extension/hooks.hpp"

#include "extension/tables.hpp"
#include "pg/catalog/extension_version.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/run_as.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/heap.h"
#include "catalog/namespace.h"
#include "executor/spi.h"
#include "tcop/utility.h"
}

namespace outbox {
namespace {

ProcessUtility_hook_type next_hook = nullptr;

// The first value of a query of the extension's own, or null where that is not installed.
const char* ask_extension(const char* query) {
    const Oid registry = pg::find_registry();
    if (!OidIsValid(registry))
        return nullptr;
    CommandCounterIncrement();
    MemoryContext memory = CurrentMemoryContext;
    return pg::run_trusted_as(table_owner(registry), [&]() -> const char* {
        SPI_connect();
        SPI_execute(query, false, 0);
        const char* value =
            MemoryContextStrdup(memory, SPI_getvalue(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, 1));
        SPI_finish();
        return value;
    });
}

// The tables that the command names, and with CASCADE those that refer to them. The text of an array.
const char* truncated_tables(const TruncateStmt& truncate) {
    List* tables = NIL;
    for (int i = 0; i < list_length(truncate.relations); ++i)
        if (const Oid table = RangeVarGetRelid(list_nth_node(RangeVar, truncate.relations, i), NoLock, true))
            tables = lappend_oid(tables, table);
    for (int known = 0; truncate.behavior == DROP_CASCADE && known < list_length(tables);) {
        known = list_length(tables);
        tables = list_concat_unique_oid(tables, heap_truncate_find_FKs(tables));
    }
    StringInfo text = makeStringInfo();
    for (int i = 0; i < list_length(tables); ++i)
        appendStringInfo(text, i > 0 ? ",%u" : "%u", list_nth_oid(tables, i));
    return psprintf("{%s}", text->data);
}

// An outbox keeps the rows that a stream may yet have to read.
void guard_truncate(const TruncateStmt& truncate) {
    if (!XactReadOnly && pg::extension_is_current())
        ask_extension(
            psprintf("SELECT outbox._before_truncate('%s', '%u')", truncated_tables(truncate), GetUserId()));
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
    if (IsA(command, TruncateStmt))
        pg::entry([&] { guard_truncate(*castNode(TruncateStmt, command)); });
    if (takes_privileges)
        pg::entry([&] { known_gaps = ask_extension("SELECT outbox._privilege_gaps()"); });
    (next_hook != nullptr ? next_hook : standard_ProcessUtility)(
        plan, text, read_only_tree, context, parameters, environment, destination, completion);
    if (known_gaps != nullptr)
        pg::entry([&] {
            ask_extension(psprintf("SELECT outbox._check_privileges(%s)", quote_literal_cstr(known_gaps)));
        });
    if (reassigns)
        pg::entry([] { ask_extension("SELECT outbox._review_coverage()"); });
}

} // namespace

void install_utility_hook() {
    next_hook = std::exchange(ProcessUtility_hook, process_utility);
}

} // namespace outbox
