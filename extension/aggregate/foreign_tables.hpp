#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/plannodes.h"
}

// A foreign data wrapper ends its remote transactions in a callback of its own, which may have run by the
// time aggregates are built. If postgres_fdw is used after that, the server panics at the end of the commit.
namespace outbox {

// Inside pg::call().
void refuse_foreign_tables(const PlannedStmt& plan);

// Runs `body` inside pg::call(). Whatever in it uses a foreign table or server fails.
void without_foreign_tables(void (*body)());

} // namespace outbox
