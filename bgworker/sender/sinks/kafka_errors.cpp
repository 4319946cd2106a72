#include "bgworker/sender/sinks/kafka_errors.hpp"

#include <algorithm>
#include <cctype>

#include "common/spelling.hpp"

namespace outbox {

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
    case RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP:
        return Outcome::split(cause("rejected the event for", error));
    case RD_KAFKA_RESP_ERR__PURGE_QUEUE:
    case RD_KAFKA_RESP_ERR__PURGE_INFLIGHT:
    case RD_KAFKA_RESP_ERR__FATAL:
    case RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER:
    case RD_KAFKA_RESP_ERR_UNKNOWN_PRODUCER_ID:
        // The producer stopped so as not to overtake a failed message, which has an outcome of its own.
        if (fatal == RD_KAFKA_RESP_ERR__GAPLESS_GUARANTEE)
            return Outcome::again();
        return Outcome::retry(cause("cannot write to", fatal != RD_KAFKA_RESP_ERR_NO_ERROR ? fatal : error));
    default:
        return Outcome::retry(cause("cannot write to", error));
    }
}

std::string kafka_connection_cause(std::string_view error) {
    return "Kafka: " + std::string(error.substr(0, error.find(" (after ")));
}

bool is_kafka_topic_name(std::string_view name) {
    constexpr std::size_t longest = 249;
    const auto allowed = [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '.' || c == '_' || c == '-';
    };
    return !name.empty() && name.size() <= longest && name != "." && name != ".." &&
           std::ranges::all_of(name, allowed);
}

} // namespace outbox
