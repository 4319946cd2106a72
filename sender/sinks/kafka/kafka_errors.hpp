#pragma once

#include <string>
#include <string_view>

#include <librdkafka/rdkafka.h>

#include "sender/sinks/sink.hpp"

namespace outbox {

// Two failures that the library has no code of its own for. It reports neither of these for a message.
inline constexpr auto kafka_too_large_for_sink = RD_KAFKA_RESP_ERR__VALUE_SERIALIZATION;
inline constexpr auto kafka_no_offset = RD_KAFKA_RESP_ERR__NO_OFFSET;

// Whether a broker has refused a batch for its size.
bool kafka_refuses_size(rd_kafka_resp_err_t error);

// What a message's error means. `fatal` is the error that has ended its producer, if any.
Outcome kafka_outcome(rd_kafka_resp_err_t error, rd_kafka_resp_err_t fatal, std::string_view topic);

// Likewise, but blames the message for its size, or for a timestamp that it chose itself.
Outcome kafka_outcome(rd_kafka_resp_err_t error, rd_kafka_resp_err_t fatal, const Message& message);

// For a message that names a partition beyond those of its topic.
Outcome kafka_missing_partition(const Message& message);

// A connection error without its timings and counts, which differ on every attempt.
std::string kafka_connection_cause(std::string_view error);

} // namespace outbox
