#pragma once

#include "extension/query_rows.hpp"

namespace outbox {

// Until the enclosing pg::run_as() ends, the session's settings do not change what a user's SQL makes of
// a value, or whether it may read a table with row security.
void pin_output_settings();

// The query that outbox._store_query() has kept under `name`, to be run as `role`.
PreparedQuery prepare_stored_query(const char* name, std::span<Oid> parameter_types, Oid role);

} // namespace outbox
