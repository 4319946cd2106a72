#include "pg/run_as.hpp"

#include "pg/internals/owners_code.hpp"

extern "C" {
#include "utils/guc.h"
}

namespace outbox::pg {

void override_setting(const char* name, const char* value) {
    set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

detail::RoleScope::RoleScope(Oid role, int restrictions)
    : settings_level_(NewGUCNestLevel()), is_restricted_(restrictions != 0) {
    if (is_restricted_)
        owners_code::begin(role);
    GetUserIdAndSecContext(&user_, &security_context_);
    SetUserIdAndSecContext(role, security_context_ | SECURITY_LOCAL_USERID_CHANGE | restrictions);
}

detail::RoleScope::~RoleScope() {
    if (is_restricted_)
        owners_code::end();
    AtEOXact_GUC(false, settings_level_);
    SetUserIdAndSecContext(user_, security_context_);
}

void detail::RoleScope::check_result() const {
    if (is_restricted_)
        owners_code::check_result();
}

} // namespace outbox::pg
