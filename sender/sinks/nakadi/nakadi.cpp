#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "common/limits.hpp"
#include "common/percent_encoding.hpp"
#include "common/spelling.hpp"
#include "common/topic_names.hpp"
#include "sender/http/http_url.hpp"
#include "sender/sinks/nakadi/nakadi_replies.hpp"
#include "sender/sinks/request_sink.hpp"

namespace outbox {
namespace {

constexpr std::size_t usual_batch = 500;
constexpr std::size_t largest_batch = 10000;
constexpr std::size_t batch_bytes = 2 * limits::mebibyte;
// Nakadi itself may wait 35 s for Kafka, after 40 s for a change of storage.
constexpr std::chrono::seconds patience{90};
// How long a description vouches for the events that were waiting when it was asked for.
constexpr Duration check_lifetime{1000};

std::string base_url(const Options& options) {
    const std::string url = HttpUrl(options, "url").text();
    if (url.find_first_of("?#{") != std::string::npos || url.find("/event-types") != std::string::npos)
        throw invalid_option(
            "url", "must be Nakadi's base URL",
            "Write it as https://nakadi.example.org; the stream's topic names the event type.");
    return url.substr(0, url.find_last_not_of('/') + 1);
}

// Sends an event again that overtook an earlier one of its key, so that the key at least ends up right.
void repeat_overtakers(const Batch& batch, std::vector<Outcome>& outcomes) {
    std::set<std::string_view> failed_keys;
    for (std::size_t i = 0; i < outcomes.size(); ++i) {
        const std::optional<std::string_view>& key = batch.messages[i]->key;
        if (key && outcomes[i].kind != Outcome::Kind::delivered)
            failed_keys.insert(*key);
        else if (key && failed_keys.contains(*key))
            outcomes[i] = Outcome::again();
    }
}

class NakadiSink final : public RequestSink {
public:
    static OptionTable option_table() {
        return with_shared_options({{{.name = "url", .type = OptionType::url, .required = true},
                                     {.name = "gzip", .type = OptionType::boolean},
                                     {.name = "strict_order", .type = OptionType::boolean}},
                                    HttpCredentials::option_table()});
    }

    NakadiSink(const SinkContext& context, const Options& options)
        : RequestSink(context, options, {.timeout = patience, .requests = 4}), url_(base_url(options)),
          strict_order_(options.boolean("strict_order", true)),
          flow_prefix_(percent_encoded(context.stream, Unescaped::uri_component) + "-" +
                       std::to_string(std::random_device()()) + "-") {}

    SinkLimits limits() const override {
        return {.messages = batch_size(usual_batch, largest_batch),
                .bytes = batch_bytes,
                .requests = requests_in_flight(),
                .ordering = strict_order_ ? Ordering::message_per_key : Ordering::request_per_key};
    }

    // Nakadi cannot be told which description an event was written for, and takes a `data` envelope as the
    // fields of a `business` event. So the description is read again before events are sent, and once more
    // before a rejection counts.
    void send(const Batch& batch, Completion complete) override {
        if (batch.written_for.empty() || !refusals(batch).empty())
            return RequestSink::send(batch, std::move(complete));

        const Check& last = checks_[std::string(batch.topic)];
        if (batch.messages.back()->number <= last.newest_number && Clock::now() < last.expires_at)
            return publish(batch, complete);
        check_description(batch, complete, [this, &batch, complete] { publish(batch, complete); });
    }

    void describe(std::string_view topic, Described described) override {
        // No such type can ever exist, so its events must not wait for it: send() rejects them.
        if (!is_nakadi_event_type(topic)) {
            described({});
            return;
        }
        exchange(request_for(topic, ""), [this, topic, described](const HttpReply& reply) {
            const std::optional<nakadi::EventType> type = nakadi::read_event_type(reply);
            if (!type)
                described(nakadi::failed_description(topic, reply));
            else if (type->partition_strategy == "user_defined")
                describe_with_partitions(topic, *type, described);
            else
                described(nakadi::description(*type));
        });
    }

    std::string test(std::string_view topic) override {
        if (!topic.empty() && !is_nakadi_event_type(topic))
            throw Error(sqlstate::invalid_parameter_value,
                        "the topic is not a valid name for a Nakadi event type");
        const HttpRequest request =
            topic.empty() ? HttpRequest{url_ + "/event-types"} : request_for(topic, "");
        return nakadi::judge_test(topic, await_reply(request));
    }

private:
    // The last time that a topic was found to be as its messages were written for.
    struct Check {
        std::uint64_t newest_number = 0;
        Instant expires_at;
    };

    // Calls `go_on` if the description still holds, and otherwise fails the batch.
    void check_description(const Batch& batch, const Completion& complete,
                           const std::function<void()>& go_on) {
        describe(batch.topic, [this, &batch, complete, go_on](const TopicDescription& current) {
            Check& check = checks_[std::string(batch.topic)];
            if (current.failure.empty() && current.properties == batch.written_for) {
                check = {std::max(check.newest_number, batch.newest_number), Clock::now() + check_lifetime};
                return go_on();
            }
            check = {};
            if (current.failure.empty())
                return complete({Outcome::retry("Nakadi event type " + in_quotes(batch.topic) +
                                                " has changed: its events are written anew")});
            complete({(current.may_be_specific ? Outcome::failed : Outcome::retry)(current.failure,
                                                                                   current.retry_after)});
        });
    }

    void publish(const Batch& batch, const Completion& complete) {
        exchange(build(batch), [this, &batch, complete](const HttpReply& reply) {
            const std::vector<Outcome> outcomes = classify(batch, reply);
            const auto has = [&](Outcome::Kind kind) {
                return std::ranges::find(outcomes, kind, &Outcome::kind) != outcomes.end();
            };
            if (has(Outcome::Kind::retry))
                checks_[std::string(batch.topic)] = {};
            if (has(Outcome::Kind::rejected) || (has(Outcome::Kind::split) && batch.messages.size() == 1))
                check_description(batch, complete, [complete, outcomes] { complete(outcomes); });
            else
                complete(outcomes);
        });
    }

    void describe_with_partitions(std::string_view topic, nakadi::EventType type,
                                  const Described& described) {
        exchange(request_for(topic, "/partitions"),
                 [topic, type = std::move(type), described](const HttpReply& reply) mutable {
                     type.partitions = nakadi::read_partition_count(reply).value_or(0);
                     described(type.partitions == 0 ? nakadi::failed_description(topic, reply)
                                                    : nakadi::description(type));
                 });
    }

    HttpRequest request_for(std::string_view event_type, std::string_view resource) {
        HttpRequest request{.url = (url_ + "/event-types/").append(event_type).append(resource)};
        if (!credentials().sets_header("x-flow-id"))
            request.headers.emplace_back("X-Flow-Id", flow_prefix_ + std::to_string(++requests_made_));
        return request;
    }

    std::optional<std::string> refusal(const Message& message) const override {
        if (!is_nakadi_event_type(message.topic))
            return "the topic is not a valid name for a Nakadi event type";
        if (!message.body || message.body->empty())
            return "a Nakadi event needs a body";
        return std::nullopt;
    }

    HttpRequest build(const Batch& batch) override {
        HttpRequest request = request_for(batch.topic, "/events");
        request.headers.emplace_back("Content-Type", "application/json");
        request.body = json_array(batch);
        return request;
    }

    std::vector<Outcome> classify(const Batch& batch, const HttpReply& reply) override {
        std::vector<Outcome> outcomes = nakadi::classify(batch.topic, batch.messages.size(), reply);
        if (!strict_order_)
            repeat_overtakers(batch, outcomes);
        return outcomes;
    }

    std::string url_;
    bool strict_order_;
    std::string flow_prefix_;
    std::uint64_t requests_made_ = 0;
    std::map<std::string, Check> checks_; // by topic
};

} // namespace

SinkKind nakadi_sink_kind() {
    return request_sink_kind<NakadiSink>();
}

} // namespace outbox
