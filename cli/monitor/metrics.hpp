#pragma once

#include <string>

#include "cli/monitor/observer.hpp"

namespace outbox::cli {

// A snapshot in Prometheus's text format.
std::string metrics(const Json& snapshot);

} // namespace outbox::cli
