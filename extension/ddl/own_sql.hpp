#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/pg_list.h"
}

// How event triggers and hooks call the extension's SQL functions: as its owner, and with none of them in the
// CONTEXT of what they report. A call is text such as "_check_swaps()". Used inside pg::call().
namespace outbox {

// Returns the first column of each row, as C strings. A function that returns void gives none.
List* call_own(Oid owner, const char* call);

// The same for a STABLE function, which then sees all that is committed, at any isolation level.
List* call_own_with_latest_snapshot(Oid owner, const char* call);

// The literal of an oid[], with its quotes.
const char* oid_array(const List* oids);

} // namespace outbox
