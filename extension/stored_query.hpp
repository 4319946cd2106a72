#pragma once

#include "pg/server.hpp"

namespace outbox {

// Until the enclosing pg::run_as() ends, the session's settings do not change what a user's SQL makes of
// a value, or whether it may read a table with row security.
void pin_output_settings();

} // namespace outbox
