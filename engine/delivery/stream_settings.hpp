#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "engine/format.hpp"

namespace outbox {

enum class OnError : std::uint8_t { retry, dead_letter, skip };

// What a table can override.
struct TablePolicy {
    std::optional<std::string> filter;
    OnError on_error = OnError::retry;
    std::optional<std::string> dead_letter_topic; // UTF-8
};

// What a stream sends, where to, and what it does about a bad event.
struct StreamSettings {
    const TablePolicy& policy_of(std::uint32_t outbox) const {
        const auto overridden = table_policies.find(outbox);
        return overridden != table_policies.end() ? overridden->second : policy;
    }

    std::string name;
    std::string sink_kind;
    std::string sink_options; // UTF-8 JSON, with secrets
    std::uint32_t batch_size = 0;
    std::string event_types;
    std::string format;
    FormatOptions format_options;
    std::string body_options; // UTF-8 JSON for the sender; empty if it sends bodies as they are
    std::string topic;        // UTF-8
    TablePolicy policy;
    std::map<std::uint32_t, TablePolicy> table_policies; // by the outbox's OID
    // From skip_event(): the event to dead-letter on sight, and what blocked it.
    std::optional<std::string> skip_id;
    std::string skip_reason;
};

} // namespace outbox
