#pragma once

#include "pg/server.hpp"

// The library is replaced for a whole cluster at once, and the SQL of each database by ALTER EXTENSION
// UPDATE. In between, the library must not rely on what only its own version's SQL has.
namespace outbox::pg {

// All of these need a transaction, and cost a catalog scan only after a function has changed.

// Of this database's extension. Empty where there is none.
const std::string& extension_version();

// False where the extension is absent, has another version than the library, or is running its script.
bool extension_is_current();

// Why nothing can run in this database, if its extension has another version than the library. Or null.
const char* version_obstacle();

// Before locking an outbox to add an event. The update needs all outboxes at once, and would never get them
// from busy writers that take them in different orders. So until then, writers first take one common lock.
void make_way_for_update();

} // namespace outbox::pg
