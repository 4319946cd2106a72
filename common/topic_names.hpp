#pragma once

#include <cstddef>
#include <string_view>

// What brokers take for a name. The relay and the sender must agree on it.
namespace outbox {

inline constexpr std::size_t longest_kafka_topic = 249;

bool is_topic_name(std::string_view name);
bool is_kafka_topic_name(std::string_view name);
bool is_nakadi_event_type(std::string_view name);
bool is_sqs_queue_name(std::string_view name);

struct NameRule {
    bool (*accepts)(std::string_view name);
    const char* text; // for the hint of a refusal
};

inline constexpr NameRule any_topic_rule{is_topic_name,
                                         R"(A topic has 1 to 255 bytes, and is neither "." nor "..".)"};
inline constexpr NameRule kafka_topic_rule{
    is_kafka_topic_name, "A Kafka topic has 1 to 249 letters, digits, dots, underscores and hyphens."};
inline constexpr NameRule nakadi_event_type_rule{
    is_nakadi_event_type, "A Nakadi event type has up to 255 letters, digits, dots, underscores and hyphens; "
                          "it starts with a letter, and a letter or digit follows each dot."};
inline constexpr NameRule sqs_queue_rule{
    is_sqs_queue_name, "It names an SQS queue, which has up to 80 letters, digits, underscores and hyphens."};

} // namespace outbox
