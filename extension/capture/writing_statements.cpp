#include "extension/capture/writing_statements.hpp"

#include <algorithm>

#include "extension/capture/waiting_events.hpp"
#include "extension/hooks.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "replication/logicalworker.h"
#include "tcop/utility.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

// Targets that stand for many tables. No table that can be captured has these OIDs.
constexpr WriteTarget any_table{0};
constexpr WriteTarget any_partition{1};

struct Write {
    const void* statement;
    SubTransactionId subtransaction;
    WriteTarget target;
};

// The statements that are writing now, as a stack with the outermost first. A statement has an entry for each
// of its targets.
std::vector<Write> writes;
bool has_deferred_constraints = false;
// The start of the client's statement that loaded the library, if one did.
TimestampTz loading_statement = 0;

ExecutorStart_hook_type next_start = nullptr;
ExecutorFinish_hook_type next_finish = nullptr;
ProcessUtility_hook_type next_utility = nullptr;

bool is_innermost(const void* statement) {
    return !writes.empty() && writes.back().statement == statement;
}

void note_write(const void* statement, WriteTarget target) {
    for (auto known = writes.rbegin(); known != writes.rend() && known->statement == statement; ++known)
        if (known->target == target)
            return;
    writes.push_back({statement, GetCurrentSubTransactionId(), target});
}

void start_executor(QueryDesc* query, int flags) {
    (next_start != nullptr ? next_start : standard_ExecutorStart)(query, flags);
    const List* results = query->estate->es_opened_result_relations;
    if (results == NIL || (flags & EXEC_FLAG_EXPLAIN_ONLY) != 0)
        return;
    // The query of a foreign key's cascade does not fire its own AFTER triggers: they fire with those of the
    // statement that caused it. So its writes count as that statement's.
    const bool is_cascade = (flags & EXEC_FLAG_SKIP_TRIGGERS) != 0 && !writes.empty();
    const void* statement = is_cascade ? writes.back().statement : query;
    pg::entry([&] {
        for (int i = 0; i < list_length(results); ++i)
            note_write(statement, write_target(list_nth_node(ResultRelInfo, results, i)->ri_RelationDesc));
    });
}

void finish_executor(QueryDesc* query) {
    (next_finish != nullptr ? next_finish : standard_ExecutorFinish)(query);
    if (is_innermost(query))
        pg::entry([&] { finish_writing(query); });
}

void process_utility(PlannedStmt* plan, const char* text, bool read_only_tree, ProcessUtilityContext context,
                     ParamListInfo parameters, QueryEnvironment* environment, DestReceiver* destination,
                     QueryCompletion* completion) {
    Node* command = plan->utilityStmt;
    if (IsA(command, ConstraintsSetStmt) && castNode(ConstraintsSetStmt, command)->deferred)
        has_deferred_constraints = true;
    const bool copies_in = IsA(command, CopyStmt) && castNode(CopyStmt, command)->is_from;
    if (copies_in)
        pg::entry([&] { begin_writing(plan); });
    (next_utility != nullptr ? next_utility : standard_ProcessUtility)(
        plan, text, read_only_tree, context, parameters, environment, destination, completion);
    if (copies_in)
        pg::entry([&] { finish_writing(plan); });
}

void after_transaction(XactEvent event, void* /*argument*/) {
    if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_PREPARE && event != XACT_EVENT_ABORT)
        return;
    writes.clear();
    has_deferred_constraints = false;
}

void after_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId /*parent*/,
                          void* /*argument*/) {
    while (event == SUBXACT_EVENT_ABORT_SUB && !writes.empty() && writes.back().subtransaction >= id)
        writes.pop_back();
}

} // namespace

WriteTarget write_target(Relation table) {
    return table->rd_rel->relispartition || table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE
               ? any_partition
               : WriteTarget{RelationGetRelid(table)};
}

bool is_written_by_outer_statement(WriteTarget target) {
    return std::ranges::any_of(writes, [&](const Write& write) {
        return !is_innermost(write.statement) && (write.target == target || write.target == any_table);
    });
}

bool has_writing_statement() {
    return !writes.empty();
}

bool is_in_unknown_statement(Relation table) {
    const auto is_in_other_trigger = [] { return DatumGetInt32(pg_trigger_depth(nullptr)) > 1; };
    if (IsLogicalWorker())
        return is_in_other_trigger();
    // We missed the start of the statement that loaded the library. It lies around the current one only if we
    // are inside another trigger, or if somebody else has the table open.
    return loading_statement != 0 && GetCurrentStatementStartTimestamp() == loading_statement &&
           (is_in_other_trigger() || table->rd_refcnt > 1);
}

bool may_have_deferred_constraints() {
    return has_deferred_constraints;
}

void begin_writing(const void* statement) {
    note_write(statement, any_table);
}

void end_writing(const void* statement) {
    while (is_innermost(statement))
        writes.pop_back();
}

void finish_writing(const void* statement) {
    add_waiting_events(Wait::for_statement);
    end_writing(statement);
}

void install_statement_hooks() {
    // The library is not preloaded, and is being loaded in the middle of a transaction. We cannot know what
    // that has done so far, so assume the worst.
    if (IsTransactionState()) {
        loading_statement = GetCurrentStatementStartTimestamp();
        has_deferred_constraints = true;
    }
    next_start = std::exchange(ExecutorStart_hook, start_executor);
    next_finish = std::exchange(ExecutorFinish_hook, finish_executor);
    next_utility = std::exchange(ProcessUtility_hook, process_utility);
    RegisterXactCallback(after_transaction, nullptr);
    RegisterSubXactCallback(after_subtransaction, nullptr);
}

} // namespace outbox
