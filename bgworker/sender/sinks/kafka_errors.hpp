#pragma once

#include <string>
#include <string_view>

#include <librdkafka/rdkafka.h>

#include "bgworker/sender/sink.hpp"

namespace outbox {

// What a message's error means. `fatal` is the error that has ended its producer, if any.
Outcome kafka_outcome(rd_kafka_resp_err_t error, rd_kafka_resp_err_t fatal, std::string_view topic);

// Likewise, but blames the message for a partition or timestamp that it chose itself.
Outcome kafka_outcome(rd_kafka_resp_err_t error, rd_kafka_resp_err_t fatal, const Message& message);

// A connection error without its timings and counts, which differ on every attempt.
std::string kafka_connection_cause(std::string_view error);

} // namespace outbox
