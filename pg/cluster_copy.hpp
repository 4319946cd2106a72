#pragma once

#include "pg/server.hpp"

#include <optional>

extern "C" {
#include "datatype/timestamp.h"
}

// Whether this cluster is a physical copy whose original may still be running: its recovery began from a
// backup_label or a recovery.signal, and ended without standby mode. The server removes both files before any
// worker starts, so the postmaster notes the time in a file of ours. Each database compares that with the
// last one it has acted on, in outbox._stop_if_copied().
namespace outbox::pg::cluster_copy {

// From _PG_init, while preloading.
void detect();
// Until then, a start in standby mode takes the verdict back.
void note_end_of_recovery();

// It rises with each copy of a copy.
std::optional<TimestampTz> copied_at();

} // namespace outbox::pg::cluster_copy
