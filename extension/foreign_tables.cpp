#include "extension/foreign_tables.hpp"

#include <utility>

#include "pg/run_as.hpp"

extern "C" {
#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
}

namespace outbox {
namespace {

ExecutorStart_hook_type next_hook = nullptr;
bool refusing = false;

void start_executor(QueryDesc* query, int flags) {
    if (refusing)
        refuse_foreign_tables(*query->plannedstmt);
    (next_hook != nullptr ? next_hook : standard_ExecutorStart)(query, flags);
}

// The hook is installed here, so that other sessions do not pay for it.
class Refusal {
public:
    Refusal() {
        static bool installed = false;
        if (!std::exchange(installed, true))
            next_hook = std::exchange(ExecutorStart_hook, start_executor);
        refusing = true;
    }
    Refusal(const Refusal&) = delete;
    Refusal& operator=(const Refusal&) = delete;
    ~Refusal() { refusing = false; }
};

} // namespace

void refuse_foreign_tables(const PlannedStmt& plan) {
    for (int i = 0; i < list_length(plan.rtable); ++i) {
        const RangeTblEntry& table = *list_nth_node(RangeTblEntry, plan.rtable, i);
        if (table.rtekind == RTE_RELATION && table.relkind == RELKIND_FOREIGN_TABLE)
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("an aggregate cannot read foreign table %s",
                           quote_qualified_identifier(get_namespace_name(get_rel_namespace(table.relid)),
                                                      get_rel_name(table.relid))),
                    errhint("Its events are built during the commit. Read a local copy."));
    }
}

void without_foreign_tables(void (*body)()) {
    const Refusal refusal;
    pg::run_trusted_as(GetUserId(), [&] {
        // Where the server has this, it also stops remote estimates and utility commands, but no cached plan.
        constexpr const char* restriction = "restrict_nonsystem_relation_kind";
        if (GetConfigOption(restriction, true, false) != nullptr)
            pg::override_setting(restriction, "foreign-table");
        body();
    });
}

} // namespace outbox
