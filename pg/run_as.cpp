#include "pg/run_as.hpp"

#include "pg/internals/plpgsql_cache.hpp"

extern "C" {
#include "catalog/namespace.h"
#include "utils/guc.h"
}

namespace outbox::pg {
namespace {

fmgr_hook_type next_hook = nullptr;
needs_fmgr_hook_type next_needs_hook = nullptr;
std::vector<Oid> restricted_roles; // of the run_as() calls that are under way

// A path that lacks pg_temp starts with it. So a function with SET search_path = public would find the
// session's temporary view, and run it with the rights of a table's owner.
void search_temporary_schema_last() {
    const std::string_view path = namespace_search_path;
    if (path != "pg_temp" && !path.ends_with(" pg_temp") && !path.ends_with(",pg_temp"))
        override_setting("search_path",
                         psprintf("%s, pg_temp", path.empty() ? "pg_catalog" : namespace_search_path));
}

// The server calls this after a function's SET clauses, for those that have any or that needs_hook() names.
void around_function(FmgrHookEventType event, FmgrInfo* function, Datum* state) {
    if (event == FHET_START && !restricted_roles.empty()) {
        search_temporary_schema_last();
        plpgsql::intercept(*function);
    }
    if (next_hook != nullptr)
        next_hook(event, function, state);
}

bool needs_hook(Oid function) {
    return plpgsql::is_intercepted(function) || (next_needs_hook != nullptr && next_needs_hook(function));
}

void restrict_to(Oid role) {
    static bool has_hooks = false;
    if (!std::exchange(has_hooks, true)) {
        next_hook = std::exchange(fmgr_hook, around_function);
        next_needs_hook = std::exchange(needs_fmgr_hook, needs_hook);
    }
    restricted_roles.reserve(restricted_roles.size() + 1);
    plpgsql::act_for(role);
    restricted_roles.push_back(role);
}

void end_restriction() {
    restricted_roles.pop_back();
    plpgsql::act_for(restricted_roles.empty() ? InvalidOid : restricted_roles.back());
}

} // namespace

void override_setting(const char* name, const char* value) {
    set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

detail::RoleScope::RoleScope(Oid role, int restrictions)
    : settings_level_(NewGUCNestLevel()), is_restricted_(restrictions != 0) {
    if (is_restricted_)
        restrict_to(role);
    GetUserIdAndSecContext(&user_, &security_context_);
    SetUserIdAndSecContext(role, security_context_ | SECURITY_LOCAL_USERID_CHANGE | restrictions);
}

detail::RoleScope::~RoleScope() {
    if (is_restricted_)
        end_restriction();
    AtEOXact_GUC(false, settings_level_);
    SetUserIdAndSecContext(user_, security_context_);
}

} // namespace outbox::pg
