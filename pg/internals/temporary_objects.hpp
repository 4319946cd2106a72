#pragma once

#include "pg/server.hpp"

// An owner's function says "FROM rates", and no schema of its path has such a table. The server then looks in
// pg_temp, which no search_path can leave out. If the writer has made a temporary view of that name, its
// expressions run as the owner. No hook sees a name being looked up, so:
//  - using a temporary relation is refused, before any statement or function that comes after opening it. The
//    server notes each such opening in MyXactFlags, for PREPARE TRANSACTION;
//  - nothing notes the use of a type, and parsing a literal can already run a domain's check. So a temporary
//    type that can bring the writer's code is refused at the start.
// Neither applies if all temporary objects belong to roles that have the owner's privileges.
namespace outbox::pg::temporary_objects {

struct Watch {
    Oid role = InvalidOid;       // none if there is nothing to refuse
    bool had_opened_any = false; // the transaction, before the next watch began
};

// Starts watching code that runs as `role`, or throws. Returns the watch that it replaces.
Watch watch_for(Oid role);
void restore(Watch outer) noexcept;

// Whether the watched code has opened a temporary relation. Rolling back to a savepoint does not undo that.
bool were_used();
// Throws if so.
void refuse_if_used();

} // namespace outbox::pg::temporary_objects
