#pragma once

#include "pg/guard.hpp"

namespace outbox::pg {

// Until the enclosing run_as() ends.
void override_setting(const char* name, const char* value);

namespace detail {

class RoleScope {
public:
    RoleScope(Oid role, int restrictions);
    RoleScope(const RoleScope&) = delete;
    RoleScope& operator=(const RoleScope&) = delete;
    ~RoleScope();

    void check_result() const;

private:
    Oid user_ = InvalidOid;
    int security_context_ = 0;
    int settings_level_;
    bool is_restricted_;
};

template <typename Body>
decltype(auto) run_with_role(Oid role, int restrictions, Body& body) {
    const RoleScope scope(role, restrictions);
    return call([&]() -> decltype(auto) {
        override_setting("search_path", "pg_catalog, pg_temp");
        if constexpr (std::is_void_v<decltype(body())>) {
            body();
            scope.check_result();
        } else {
            decltype(auto) result = body();
            scope.check_result();
            return result;
        }
    });
}

} // namespace detail

// Runs code that `role` controls, with that role's privileges and no way to leave anything behind in the
// session: as a security-restricted operation, with search_path pinned and every setting rolled back.
// The body runs inside call(), and needs a transaction.
template <typename Body>
decltype(auto) run_as(Oid role, Body&& body) {
    return detail::run_with_role(role, SECURITY_RESTRICTED_OPERATION, body);
}

// The same for the extension's own code, which needs no restriction.
template <typename Body>
decltype(auto) run_trusted_as(Oid role, Body&& body) {
    return detail::run_with_role(role, 0, body);
}

} // namespace outbox::pg
