#pragma once

#include "pg/server.hpp"

extern "C" {
#include "utils/relcache.h"
}

// The DEFAULT of a generated outbox's column. Everything here runs inside pg::call().
namespace outbox {

// Whether the column has a default, other than a bare call of the function `standard`.
bool has_own_default(Relation outbox, const char* column, Oid standard);

// It runs a user's code, so call it inside pg::run_as().
NullableDatum evaluate_default(Relation outbox, const char* column);

} // namespace outbox
