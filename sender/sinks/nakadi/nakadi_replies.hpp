#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "sender/http/http_reply.hpp"

namespace outbox::nakadi {

// The reply to a POST of `count` events.
std::vector<Outcome> classify(std::string_view event_type, std::size_t count, const HttpReply& reply);

// What the nakadi format needs to know of an event type. The strings are among Nakadi's own choices.
struct EventType {
    std::string category;
    std::string cleanup_policy;
    std::string partition_strategy;
    std::size_t partitions = 0; // learnt only where the producer chooses among them
};

// Both give nothing unless the reply is what was asked for.
std::optional<EventType> read_event_type(const HttpReply& reply);
std::optional<std::size_t> read_partition_count(const HttpReply& reply);

TopicDescription description(const EventType& type);
TopicDescription failed_description(std::string_view event_type, const HttpReply& reply);

// For SinkKind::test: the reply to a GET of one event type, or of all if `event_type` is empty.
std::string judge_test(std::string_view event_type, const HttpReply& reply);

} // namespace outbox::nakadi
