#pragma once

#include "pg/server.hpp"

namespace outbox::pg {

// nextval() of an ascending sequence with no cache, for a transaction that is about to write. Unlike it, this
// leaves lastval() alone, from which drivers read the id of the application's new row. Inside pg::call().
int64 next_value_quietly(Oid sequence);

} // namespace outbox::pg
