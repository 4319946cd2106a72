#include "pg/internals/owners_code.hpp"

#include "pg/internals/plpgsql_cache.hpp"
#include "pg/internals/temporary_objects.hpp"
#include "pg/run_as.hpp"

extern "C" {
#include "catalog/namespace.h"
}

namespace outbox::pg::owners_code {
namespace {

struct Call {
    Oid role;
    temporary_objects::Watch outer_watch;
};

fmgr_hook_type next_hook = nullptr;
needs_fmgr_hook_type next_needs_hook = nullptr;
std::vector<Call> calls; // that are under way

// A path that lacks pg_temp starts with it. So a function with SET search_path = public would find the
// writer's temporary table before the owner's table or type of that name.
void search_temporary_schema_last() {
    const std::string_view path = namespace_search_path;
    if (path != "pg_temp" && !path.ends_with(" pg_temp") && !path.ends_with(",pg_temp"))
        override_setting("search_path",
                         psprintf("%s, pg_temp", path.empty() ? "pg_catalog" : namespace_search_path));
}

// The server calls this after a function's SET clauses, for those that have any or that needs_hook() names.
void around_function(FmgrHookEventType event, FmgrInfo* function, Datum* state) {
    if (event == FHET_START && !calls.empty()) {
        entry(temporary_objects::refuse_if_used);
        search_temporary_schema_last();
        plpgsql::intercept(*function);
    }
    if (next_hook != nullptr)
        next_hook(event, function, state);
}

bool needs_hook(Oid function) {
    return temporary_objects::were_used() || plpgsql::is_intercepted(function) ||
           (next_needs_hook != nullptr && next_needs_hook(function));
}

} // namespace

void begin(Oid role) {
    static bool has_hooks = false;
    if (!has_hooks) {
        plpgsql::prepare();
        next_hook = std::exchange(fmgr_hook, around_function);
        next_needs_hook = std::exchange(needs_fmgr_hook, needs_hook);
        has_hooks = true;
    }
    calls.reserve(calls.size() + 1);
    calls.push_back({role, temporary_objects::watch_for(role)});
    plpgsql::act_for(role);
}

void check_result() {
    temporary_objects::refuse_if_used();
}

void end() noexcept {
    temporary_objects::restore(calls.back().outer_watch);
    calls.pop_back();
    plpgsql::act_for(calls.empty() ? InvalidOid : calls.back().role);
}

} // namespace outbox::pg::owners_code
