#pragma once

#include <cstddef>
#include <string_view>

// What brokers take for a name. The relay and the sender must agree on it.
namespace outbox {

inline constexpr std::size_t longest_kafka_topic = 249;

bool is_kafka_topic_name(std::string_view name);
bool is_nakadi_event_type(std::string_view name);

} // namespace outbox
