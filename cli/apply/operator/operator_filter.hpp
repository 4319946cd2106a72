#pragma once

#include "cli/apply/mistake.hpp"

namespace outbox::cli {

// Turns `[?(@.source.txId > 500)]`, a Jayway JsonPath over Debezium's change event, into a stream's filter.
// Refuses what that filter cannot see, as a comparison with it would drop every event.
std::string translate_filter(const Text& filter, const std::string& id_column,
                             const std::string& payload_column);

} // namespace outbox::cli
