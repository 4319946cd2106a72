#pragma once

#include "pg/server.hpp"

// A table owner's predicate or transform runs in a writer's session. There the writer could choose what its
// names mean, and so have code of their own run with the owner's privileges. Pinning search_path stops most
// of that. These stop the rest, for pg::run_as():
//  - a function's own SET search_path, which would put pg_temp first, gets it appended;
//  - PL/pgSQL is compiled again (plpgsql_cache.hpp);
//  - what is still found in pg_temp is refused (temporary_objects.hpp).
// The first two need fmgr_hook, because the server has no other place between a function's SET clauses and
// its body. A session gets the hooks when it first runs such code.
namespace outbox::pg::owners_code {

// From now on, code runs as `role`. Calls can be nested. If it throws, nothing has begun.
void begin(Oid role);
// Throws if what the code has made must not be used.
void check_result();
void end() noexcept;

} // namespace outbox::pg::owners_code
