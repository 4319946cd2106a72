#pragma once

#include "bgworker/delivery.hpp"

// The stream's replication slot.
namespace outbox::slot {

// Acquires it for the life of the process. One that is missing or lost is created first, with a
// catch-up for every table, or as a copy of the slot that the stream takes over. Throws worker::Stop
// if that could miss events.
void open(const StreamConfig& config, Delivery& delivery);

XLogRecPtr confirmed();
void confirm(XLogRecPtr lsn);
// How much WAL it keeps although that is delivered.
std::uint64_t confirmed_bytes_kept();

} // namespace outbox::slot
