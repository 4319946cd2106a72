// What outbox.test_sink() tries for Kafka: it asks for the cluster's metadata, and for the topic's.
#include <algorithm>

#include "common/spelling.hpp"
#include "common/topic_names.hpp"
#include "sender/sinks/kafka/kafka.hpp"
#include "sender/sinks/kafka/kafka_errors.hpp"
#include "sender/sinks/kafka/kafka_properties.hpp"
#include "sender/sinks/kafka/kafka_threads.hpp"

namespace outbox {
namespace {

using Metadata = std::unique_ptr<const rd_kafka_metadata_t, KafkaDeleter<rd_kafka_metadata_destroy>>;
using KafkaTopic = std::unique_ptr<rd_kafka_topic_t, KafkaDeleter<rd_kafka_topic_destroy>>;
using KafkaQueue = std::unique_ptr<rd_kafka_queue_t, KafkaDeleter<rd_kafka_queue_destroy>>;
using KafkaEvent = std::unique_ptr<rd_kafka_event_t, KafkaDeleter<rd_kafka_event_destroy>>;

std::string counted(int count, const char* noun) {
    return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

// Empty if there was none since the last call.
std::string connection_error(rd_kafka_t& client) {
    const KafkaQueue events(rd_kafka_queue_get_main(&client));
    std::string cause;
    while (const KafkaEvent event{rd_kafka_queue_poll(events.get(), 0)})
        if (rd_kafka_event_type(event.get()) == RD_KAFKA_EVENT_ERROR &&
            rd_kafka_event_error(event.get()) != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
            cause = kafka_connection_cause(rd_kafka_event_error_string(event.get()));
    return cause;
}

// One refusal proves nothing while other brokers, or other addresses of the same, are still to be tried.
// Silence is left to the caller's timeout.
Metadata fetch_metadata(rd_kafka_t& client, rd_kafka_topic_t* topic) {
    constexpr int longest_wait_ms = 16000;
    for (int wait_ms = 2000;; wait_ms = std::min(2 * wait_ms, longest_wait_ms)) {
        const rd_kafka_metadata_t* metadata = nullptr;
        const rd_kafka_resp_err_t error = rd_kafka_metadata(&client, 0, topic, &metadata, wait_ms);
        if (error == RD_KAFKA_RESP_ERR_NO_ERROR)
            return Metadata(metadata);
        if (const std::string cause = connection_error(client); !cause.empty())
            throw test_failure(cause);
        if (error != RD_KAFKA_RESP_ERR__TRANSPORT && error != RD_KAFKA_RESP_ERR__TIMED_OUT)
            throw test_failure(std::string("Kafka: ") + rd_kafka_err2str(error));
    }
}

} // namespace

std::string test_kafka_sink(std::string_view options, std::string_view topic) {
    if (!topic.empty() && !is_kafka_topic_name(topic))
        throw test_failure(in_quotes(topic) + " is not a valid Kafka topic name");
    KafkaConf conf = KafkaProperties(options).make_conf();
    set_property(*conf, "allow.auto.create.topics", "false");
    rd_kafka_conf_set_events(conf.get(), RD_KAFKA_EVENT_ERROR);
    tame_kafka_threads(*conf);
    // Left to the end of the process: closing it can take as long as a name lookup.
    static rd_kafka_t* client = nullptr;
    client = make_producer(std::move(conf)).release();

    const KafkaTopic handle(topic.empty() ? nullptr
                                          : rd_kafka_topic_new(client, std::string(topic).c_str(), nullptr));
    const Metadata metadata = fetch_metadata(*client, handle.get());
    std::string found = "Kafka answered, and has " + counted(metadata->broker_cnt, "broker");
    if (topic.empty())
        return found;
    const rd_kafka_resp_err_t error =
        metadata->topic_cnt == 1 ? metadata->topics->err : RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
    if (error != RD_KAFKA_RESP_ERR_NO_ERROR)
        throw test_failure(kafka_outcome(error, RD_KAFKA_RESP_ERR_NO_ERROR, topic).cause);
    return found + "; topic " + in_quotes(topic) + " has " +
           counted(metadata->topics->partition_cnt, "partition");
}

} // namespace outbox
