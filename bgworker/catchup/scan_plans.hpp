#pragma once

#include "bgworker/catchup/table_scan.hpp"

// Which rows a scan sends. Both run outside a transaction.
namespace outbox {

// For each table that awaits it: the rows that are not known to be delivered, and that the slot will
// not decode.
TableScan::Plan plan_catch_up(const StreamConfig& config, XLogRecPtr read_to = InvalidXLogRecPtr);

// For the oldest replay() that was called before that position in the WAL: the retained rows from its time
// on.
TableScan::Plan plan_replay(const StreamConfig& config, XLogRecPtr read_to);

} // namespace outbox
