#pragma once

namespace outbox::pg {

namespace settings {
extern bool allow_data_loss;
extern bool enabled;
extern bool skip_foreign_wal;
extern int horizon_interval_ms;
extern int job_timeout_ms;
extern int max_job_workers;
extern int max_retained_wal_mb;
extern int publisher_interval_ms;
extern int retention_interval_ms;
extern int sender_timeout_ms;
} // namespace settings

// Inside pg::call().
void define_settings();

// Why no stream of this cluster can run, and what to do about it; nullptr if they can.
const char* delivery_obstacle();

} // namespace outbox::pg
