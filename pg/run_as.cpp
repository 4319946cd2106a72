#include "pg/run_as.hpp"

extern "C" {
#include "catalog/namespace.h"
#include "utils/guc.h"
}

namespace outbox::pg {
namespace {

fmgr_hook_type next_hook = nullptr;
int restricted_scopes = 0;

// A path that lacks pg_temp starts with it. So a function with SET search_path = public would find the
// session's temporary view, and run it with the rights of a table's owner. This runs after its SET clauses.
void search_temporary_schema_last(FmgrHookEventType event, FmgrInfo* function, Datum* state) {
    if (event == FHET_START && restricted_scopes > 0) {
        const std::string_view path = namespace_search_path;
        if (path != "pg_temp" && !path.ends_with(" pg_temp") && !path.ends_with(",pg_temp"))
            override_setting("search_path",
                             psprintf("%s, pg_temp", path.empty() ? "pg_catalog" : namespace_search_path));
    }
    if (next_hook != nullptr)
        next_hook(event, function, state);
}

} // namespace

void override_setting(const char* name, const char* value) {
    set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

detail::RoleScope::RoleScope(Oid role, int restrictions)
    : settings_level_(NewGUCNestLevel()), is_restricted_(restrictions != 0) {
    static bool has_hook = false;
    if (is_restricted_ && !std::exchange(has_hook, true))
        next_hook = std::exchange(fmgr_hook, search_temporary_schema_last);
    restricted_scopes += is_restricted_ ? 1 : 0;
    GetUserIdAndSecContext(&user_, &security_context_);
    SetUserIdAndSecContext(role, security_context_ | SECURITY_LOCAL_USERID_CHANGE | restrictions);
}

detail::RoleScope::~RoleScope() {
    restricted_scopes -= is_restricted_ ? 1 : 0;
    AtEOXact_GUC(false, settings_level_);
    SetUserIdAndSecContext(user_, security_context_);
}

} // namespace outbox::pg
