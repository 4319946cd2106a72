#pragma once

#include <string>

#include "cli/monitor/observer.hpp"

namespace outbox::cli {

struct ReportStyle {
    bool colours = false;
    bool rates = false; // they take two snapshots
};

// A snapshot for a terminal.
std::string report(const Json& snapshot, ReportStyle style);

} // namespace outbox::cli
