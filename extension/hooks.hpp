#pragma once

// From _PG_init.
namespace outbox {

// A commit wakes this database's relays, and its scheduler if it changed the configuration.
void install_commit_hook();
// Workers leave a database that is about to be dropped, copied, renamed or moved.
void install_database_hook();
// Captures know which statements are writing, and add the events that have waited for one to end.
void install_statement_hooks();
// Captures and aggregates see the rows that TRUNCATE removes.
void install_truncate_hook();
// TRUNCATE spares undelivered events, and changes of roles leave stored code its privileges.
void install_utility_hook();
// SECURITY LABEL FOR pg_outbox is accepted, as dumps need.
void install_label_provider();
inline constexpr const char* label_provider = "pg_outbox";

} // namespace outbox
