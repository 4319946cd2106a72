#pragma once

#include "pg/server.hpp"

namespace outbox {

// InvalidOid for a table that is gone.
Oid table_owner(Oid table);

} // namespace outbox
