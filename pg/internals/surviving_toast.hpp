#pragma once

#include "pg/server.hpp"

#include <optional>

namespace outbox::pg {

// Follows a TOAST pointer of a decoded tuple, inside pg::call(). Nothing protects such a value, so the result
// is empty if it has been vacuumed away, if its table has since got new files, or if DDL is at work on them.
std::optional<Datum> fetch_surviving_toast(Datum pointer);

} // namespace outbox::pg
