#pragma once

#include "pg/query.hpp"

#include <map>

#include "engine/format.hpp"
#include "pg/query.hpp"

namespace outbox {

enum class OnError : std::uint8_t { retry, dead_letter, skip };

// What a table can override.
struct TablePolicy {
    std::optional<std::string> filter;
    OnError on_error = OnError::retry;
    std::optional<std::string> dead_letter_topic;
};

// A stream's settings. A relay runs with one revision of them from start to end.
struct StreamConfig {
    // Inside a transaction. Throws worker::Stop if the stream is gone or should not run.
    static StreamConfig load(const std::string& slot_name);
    // Inside a transaction.
    void stop_if_outdated() const;
    // A query for work, in a transaction of its own. Work that came with newer settings is left to the next
    // relay, since this one would drop the events of types that it does not carry, and call them sent.
    std::vector<pg::Row> take_work(const char* query, std::initializer_list<pg::Value> parameters) const;

    const TablePolicy& policy_of(Oid outbox) const;

    std::string name;
    std::string slot_name;
    std::uint64_t revision = 0;
    std::string sink_kind;
    std::string sink_options; // UTF-8 JSON, with secrets
    std::uint32_t batch_size = 0;
    std::string event_types;
    std::string format;
    FormatOptions format_options;
    std::string body_options; // UTF-8 JSON for the sender; empty if it sends bodies as they are
    std::string topic;
    TablePolicy policy;
    std::map<Oid, TablePolicy> table_policies;
    // From skip_event(): the event to dead-letter on sight, and what blocked it.
    std::optional<std::string> skip_id;
    std::string skip_reason;
};

} // namespace outbox
