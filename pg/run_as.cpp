#include "pg/run_as.hpp"

extern "C" {
#include "utils/guc.h"
}

namespace outbox::pg {

void override_setting(const char* name, const char* value) {
    set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

detail::RoleScope::RoleScope(Oid role, int restrictions) : settings_level_(NewGUCNestLevel()) {
    GetUserIdAndSecContext(&user_, &security_context_);
    SetUserIdAndSecContext(role, security_context_ | SECURITY_LOCAL_USERID_CHANGE | restrictions);
}

detail::RoleScope::~RoleScope() {
    AtEOXact_GUC(false, settings_level_);
    SetUserIdAndSecContext(user_, security_context_);
}

} // namespace outbox::pg
