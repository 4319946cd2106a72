#pragma once

#include "pg/server.hpp"

namespace outbox {

// From _PG_init, while preloading.
void register_launcher();
void register_slot_cleaners();

// The workers' main functions, to run inside pg::entry().
void run_launcher();
void run_scheduler(Oid database);
void run_relay(Oid database, const char* slot_name);
void run_slot_repair(Oid database, const char* slot_name);
void run_slot_cleaner(Oid database);
void run_job(Oid database, const char* id);

} // namespace outbox
