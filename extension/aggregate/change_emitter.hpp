#pragma once

#include "extension/aggregate/change_record.hpp"
#include "extension/change_log.hpp"

namespace outbox {

// Locks the roots that a range of the log touches, adds an event for each, and returns how many.
// Inside pg::call().
std::uint64_t emit_changes(ChangeLog& log, ChangeLog::Range range, const std::vector<ChangeSource>& sources);

} // namespace outbox
