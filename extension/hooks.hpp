#pragma once

// From _PG_init.
namespace outbox {

// A commit wakes this database's relays, and its scheduler if it changed the configuration.
void install_commit_hook();
// Workers leave a database that is about to be dropped, copied, renamed or moved.
void install_database_hook();
// TRUNCATE spares undelivered events and warns for a captured table's partition, and changes of roles leave
// stored code its privileges.
void install_utility_hook();
// The text of a statement that sets a sink's options stays out of the log.
void install_log_hook();

} // namespace outbox
