#pragma once

#include "pg/server.hpp"

// PL/pgSQL looks up the types of a function's variables at a session's first call, under that caller's
// search_path, and keeps the result whoever calls next. So a writer could have "text" mean a domain of their
// own, whose check would then run with the privileges of a table's owner. Hence a function is compiled again
// before it first runs on a role's behalf.
//
// This leans on the layout of plpgsql.h, and on the server recompiling a function whose fn_xmin is not that
// of its row in pg_proc.
namespace outbox::pg::plpgsql {

// Once in a session, before act_for(), which then cannot fail.
void prepare();

// From now on, functions run on behalf of `role`. InvalidOid ends that.
void act_for(Oid role);

// Whether calls of the function have to pass intercept(). These two run inside call().
bool is_intercepted(Oid function);
// For fmgr_hook. Leaves a function in another language as it is.
void intercept(FmgrInfo& function);

} // namespace outbox::pg::plpgsql
