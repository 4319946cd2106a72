#include "sender/sinks/connection_tests.hpp"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "common/spelling.hpp"
#include "common/topic_names.hpp"
#include "sender/config/encryption_keys.hpp"
#include "sender/descriptor.hpp"
#include "sender/sinks/file/line_file.hpp"
#include "sender/sinks/kafka/kafka_errors.hpp"
#include "sender/sinks/kafka/kafka_properties.hpp"
#include "sender/sinks/kafka/kafka_threads.hpp"
#include "sender/sinks/nakadi/nakadi_replies.hpp"
#include "sender/sinks/sink_kinds.hpp"
#include "sender/sinks/sqs/sqs_replies.hpp"

namespace outbox::connection_test {
namespace {

using Json = nlohmann::json;
using Metadata = std::unique_ptr<const rd_kafka_metadata_t, KafkaDeleter<rd_kafka_metadata_destroy>>;
using KafkaTopic = std::unique_ptr<rd_kafka_topic_t, KafkaDeleter<rd_kafka_topic_destroy>>;
using KafkaQueue = std::unique_ptr<rd_kafka_queue_t, KafkaDeleter<rd_kafka_queue_destroy>>;
using KafkaEvent = std::unique_ptr<rd_kafka_event_t, KafkaDeleter<rd_kafka_event_destroy>>;

[[noreturn]] void fail(const std::string& cause) {
    throw Error(sqlstate::system_error, cause);
}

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
            fail(cause);
        if (error != RD_KAFKA_RESP_ERR__TRANSPORT && error != RD_KAFKA_RESP_ERR__TIMED_OUT)
            fail(std::string("Kafka: ") + rd_kafka_err2str(error));
    }
}

} // namespace

std::string try_sink(std::string_view kind, std::string_view options, std::string_view topic) {
    const EncryptionKeys keys(kind, options);
    const Json given = parse_options(options);
    for (const auto& key : member(given, "encryption_keys").items())
        decode_encryption_key(key.key(), keys.find(key.key()).value());
    return find_sink_kind(kind).test(keys.other_options(), topic);
}

std::string try_file(std::string_view options, std::string_view /*topic*/) {
    const std::filesystem::path path = text_member(parse_options(options), "path");
    const std::string name = in_quotes(path.native());
    refuse_data_directory(path);

    std::error_code unknown;
    if (!exists(symlink_status(path, unknown))) {
        if (faccessat(AT_FDCWD, path.parent_path().c_str(), R_OK | W_OK | X_OK, AT_EACCESS) != 0)
            throw system_failure("create file " + name);
        return "file " + name + " can be created";
    }
    if (faccessat(AT_FDCWD, path.c_str(), R_OK | W_OK, AT_EACCESS) != 0)
        throw system_failure("open file " + name);
    if (!is_regular_file(path, unknown))
        fail(name + " is not a regular file");
    return "file " + name + " can be written";
}

std::string try_kafka(std::string_view options, std::string_view topic) {
    if (!topic.empty() && !is_kafka_topic_name(topic))
        fail(in_quotes(topic) + " is not a valid Kafka topic name");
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
        fail(kafka_outcome(error, RD_KAFKA_RESP_ERR_NO_ERROR, topic).cause);
    return found + "; topic " + in_quotes(topic) + " has " +
           counted(metadata->topics->partition_cnt, "partition");
}

std::string url_for(const HttpUrl& url, std::string_view topic) {
    if (topic.empty() && url.for_topic(topic) != url.text())
        fail("the sink's URL has {topic}: name one with topic => ...");
    if (!url.can_hold(topic))
        fail("a topic that is only dots cannot be part of a URL");
    return url.for_topic(topic);
}

std::string sqs_attributes_request(const std::string& queue_url) {
    return Json{{"QueueUrl", queue_url}, {"AttributeNames", Json::array({"QueueArn"})}}.dump();
}

std::string judge_http(const HttpReply& reply) {
    constexpr std::string_view peer = "the receiver";
    constexpr int method_not_allowed = 405;
    constexpr int not_implemented = 501;
    if (reply.is_success() || reply.status == http_status::bad_request ||
        reply.status == method_not_allowed || reply.status == not_implemented)
        return reply_summary(peer, reply) + " to OPTIONS; only an event can show that it accepts one";
    const bool is_ambiguous =
        reply.status == http_status::forbidden || reply.status == http_status::not_found;
    fail(
        outage(peer, reply,
               is_ambiguous ? "check the path and the credentials, unless it answers so to all but POST" : "")
            .cause);
}

std::string judge_nakadi(std::string_view event_type, const HttpReply& reply) {
    if (!event_type.empty()) {
        if (!nakadi::read_event_type(reply))
            fail(nakadi::failed_description(event_type, reply).failure);
        return "Nakadi answered, and has event type " + in_quotes(event_type);
    }
    if (!reply.is_success())
        fail(outage("Nakadi", reply).cause);
    if (!(reply.truncated ? reply.body.starts_with('[') : parse_body(reply).is_array()))
        fail(outage("Nakadi", reply, "the reply is not what Nakadi sends").cause);
    return "Nakadi answered, and listed its event types";
}

std::string judge_sqs(const HttpReply& reply) {
    if (reply.is_success() && member(parse_body(reply), "Attributes").is_object())
        return "SQS answered, and has the queue";
    if (reply.is_success())
        fail(outage("SQS", reply, "the reply is not what SQS sends").cause);
    const std::string cause = sqs::classify_error(reply).cause;
    // Sending needs no more than sqs:SendMessage.
    if (cause.find("AccessDenied") == std::string::npos)
        fail(cause);
    return "SQS answered, but the credentials lack sqs:GetQueueAttributes, so the queue was not checked";
}

} // namespace outbox::connection_test
