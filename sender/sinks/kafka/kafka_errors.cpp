#include "sender/sinks/kafka/kafka_errors.hpp"

#include <algorithm>

#include "common/spelling.hpp"

namespace outbox {

bool kafka_refuses_size(rd_kafka_resp_err_t error) {
    return error == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE || error == RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE;
}

Outcome kafka_outcome(rd_kafka_resp_err_t error, rd_kafka_resp_err_t fatal, std::string_view topic) {
    const auto cause = [&](const char* verb, rd_kafka_resp_err_t code) {
        return std::string("Kafka ") + verb + " topic " + in_quotes(topic) + ": " + rd_kafka_err2str(code) +
               " (" + rd_kafka_err2name(code) + ")";
    };

    switch (error) {
    case RD_KAFKA_RESP_ERR_NO_ERROR:
        return Outcome::delivered();
    case RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE:
    case RD_KAFKA_RESP_ERR_INVALID_RECORD:
    case RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE:
        return Outcome::split(cause("rejected the event for", error));
    case RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC:
    case RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION:
    case RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART:
    case RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION:
    case RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED:
        return Outcome::failed(cause("cannot write to", error));
    case kafka_no_offset:
        return Outcome::retry("Kafka did not confirm with an offset that topic " + in_quotes(topic) +
                              " has the events");
    case RD_KAFKA_RESP_ERR__PURGE_QUEUE:
    case RD_KAFKA_RESP_ERR__PURGE_INFLIGHT:
    case RD_KAFKA_RESP_ERR__FATAL:
    case RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER:
    case RD_KAFKA_RESP_ERR_UNKNOWN_PRODUCER_ID:
        return Outcome::retry(cause("cannot write to", fatal != RD_KAFKA_RESP_ERR_NO_ERROR ? fatal : error));
    default: // also INVALID_TIMESTAMP: the time is this machine's, so no event is to blame
        return Outcome::retry(cause("cannot write to", error));
    }
}

Outcome kafka_outcome(rd_kafka_resp_err_t error, rd_kafka_resp_err_t fatal, const Message& message) {
    if (error == kafka_too_large_for_sink)
        return Outcome::rejected("the event is too large for the sink's message.max.bytes",
                                 "its body has " + std::to_string(message.body.value_or("").size()) +
                                     " bytes");
    if (error == RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP && message.timestamp)
        return Outcome::split("Kafka topic " + in_quotes(message.topic) +
                                  " does not accept the event's timestamp (INVALID_TIMESTAMP)",
                              "it is " + std::to_string(*message.timestamp) + " ms after 1970");
    return kafka_outcome(error, fatal, message.topic);
}

Outcome kafka_missing_partition(const Message& message) {
    return Outcome::split("Kafka topic " + in_quotes(message.topic) + " lacks the event's partition",
                          "it names partition " + std::to_string(message.partition.value_or(0)));
}

std::string kafka_connection_cause(std::string_view error) {
    std::string cause = "Kafka: " + std::string(error.substr(0, error.find(" (after ")));
    // Older versions repeat their nonce, which the broker reports as a wrong password.
    constexpr int scram_fixed_in = 0x02060100;
    if (rd_kafka_version() < scram_fixed_in && cause.find("mechanism SCRAM") != std::string::npos)
        cause.append(" (with Kafka 4, SCRAM needs librdkafka 2.6.1 or later, and this is ")
            .append(rd_kafka_version_str())
            .append(")");
    return cause;
}

} // namespace outbox
