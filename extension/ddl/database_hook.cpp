// A worker's connection and its slot would make these commands fail with "being accessed by other users".
#include <algorithm>

#include "extension/hooks.hpp"
#include "pg/compat.hpp"
#include "pg/guard.hpp"
#include "pg/shared_state.hpp"

extern "C" {
#include "access/htup_details.h"
#include "access/xact.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "storage/ipc.h"
#include "tcop/utility.h"
#include "utils/syscache.h"
#include "utils/wait_event.h"
}

namespace outbox {
namespace {

using pg::shared::Locked;

ProcessUtility_hook_type next_hook = nullptr;

const char* find_option(List* options, const char* name) {
    for (int i = 0; i < list_length(options); ++i) {
        auto* option = list_nth_node(DefElem, options, i);
        if (strcmp(option->defname, name) == 0 && option->arg != nullptr)
            return defGetString(option);
    }
    return nullptr;
}

const char* database_needed_alone(Node* statement) {
    switch (nodeTag(statement)) {
    case T_DropdbStmt:
        return castNode(DropdbStmt, statement)->dbname;
    case T_CreatedbStmt: {
        const char* source = find_option(castNode(CreatedbStmt, statement)->options, "template");
        return source != nullptr ? source : "template1";
    }
    case T_RenameStmt: {
        const auto* rename = castNode(RenameStmt, statement);
        return rename->renameType == OBJECT_DATABASE ? rename->subname : nullptr;
    }
    case T_AlterDatabaseStmt: {
        const auto* alter = castNode(AlterDatabaseStmt, statement);
        return find_option(alter->options, "tablespace") != nullptr ? alter->dbname : nullptr;
    }
    default:
        return nullptr;
    }
}

// Nobody may interrupt a database's streams with a command that the server is going to refuse them.
bool may_interrupt(Oid database, Node* statement, ProcessUtilityContext context) {
    if (IsA(statement, RenameStmt) ? !pg::may_create_databases()
                                   : IsInTransactionBlock(context == PROCESS_UTILITY_TOPLEVEL))
        return false;
    if (!IsA(statement, CreatedbStmt))
        return database != MyDatabaseId && pg::owns_database(database);
    HeapTuple row = SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(database));
    const bool is_template =
        row != nullptr && reinterpret_cast<Form_pg_database>(GETSTRUCT(row))->datistemplate;
    return pg::may_create_databases() && (is_template || pg::owns_database(database));
}

// Says whether any worker is still there.
bool suspend(Oid oid) {
    const Locked shared;
    pg::shared::Database* database = shared->find_or_add_database(oid);
    if (database == nullptr)
        return false;
    database->suspended_by = MyProcPid;
    database->scheduler.terminate();
    bool any_running = database->scheduler.pid != 0;
    for (const pg::shared::Stream& stream : shared->streams) {
        if (stream.database == oid && stream.activity.relay.pid != 0) {
            stream.activity.relay.terminate();
            any_running = true;
        }
    }
    return any_running;
}

void resume(int /*code*/, Datum oid) {
    pg::entry([&] {
        const Locked shared;
        pg::shared::Database* database = shared->find_database(DatumGetObjectId(oid));
        if (database == nullptr || database->suspended_by != MyProcPid)
            return;
        database->suspended_by = 0;
        if (!database->wanted && database->scheduler.pid == 0)
            *database = {};
        shared->launcher.wake();
    });
}

// Past this the server's own check takes over, and refuses the command.
void await_workers(Oid database) {
    constexpr long step_ms = 10;
    constexpr long longest_ms = 6000;
    for (long waited = 0; waited < longest_ms && pg::entry([&] { return suspend(database); });
         waited += step_ms) {
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, step_ms, PG_WAIT_EXTENSION);
        ResetLatch(MyLatch);
        CHECK_FOR_INTERRUPTS();
    }
}

void process_utility(PlannedStmt* plan, const char* text, bool read_only_tree, ProcessUtilityContext context,
                     ParamListInfo parameters, QueryEnvironment* environment, DestReceiver* destination,
                     QueryCompletion* completion) {
    const auto run = [&] {
        (next_hook != nullptr ? next_hook : standard_ProcessUtility)(
            plan, text, read_only_tree, context, parameters, environment, destination, completion);
    };
    const char* name = database_needed_alone(plan->utilityStmt);
    const Oid database = name != nullptr ? get_database_oid(name, true) : InvalidOid;
    if (!OidIsValid(database) || !may_interrupt(database, plan->utilityStmt, context))
        return run();

    PG_ENSURE_ERROR_CLEANUP(resume, ObjectIdGetDatum(database));
    await_workers(database);
    run();
    PG_END_ENSURE_ERROR_CLEANUP(resume, ObjectIdGetDatum(database));
    resume(0, ObjectIdGetDatum(database));
}

} // namespace

void install_database_hook() {
    next_hook = std::exchange(ProcessUtility_hook, process_utility);
}

} // namespace outbox
