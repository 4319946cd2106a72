#include "bgworker/sender/sinks/kafka.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "bgworker/sender/sinks/kafka_errors.hpp"
#include "bgworker/sender/sinks/kafka_producer.hpp"
#include "common/topic_names.hpp"

namespace outbox {
namespace {

constexpr std::size_t default_batch_size = 1000;
constexpr std::size_t smallest_batch_bytes = 4096;
constexpr Duration inspection_interval{500};
constexpr Duration linger_while_busy{5};

// A broker rejects a whole batch for one record, and an ordinary producer then carries on with the next
// batch, past the innocent. So the main producer is gapless: it dies at its first failure and is replaced.
// The suspects go one at a time through a second producer, which survives a rejection.
class KafkaSink final : public Sink {
public:
    KafkaSink(const SinkContext& context, std::string_view options)
        : loop_(context.loop), properties_(options),
          batch_size_(context.batch_size > 0 ? context.batch_size : default_batch_size),
          batch_bytes_(std::min(properties_.size("batch.size"), properties_.size("message.max.bytes"))),
          timer_(loop_, [this] { inspect(); }) {
        prepare(main_); // so that the first event finds a connection
    }

    SinkLimits limits() const override {
        return {.messages = batch_size_,
                .bytes = batch_bytes_,
                .requests = std::numeric_limits<std::size_t>::max(),
                .ordering = Ordering::pipelined,
                .linger = linger_while_busy};
    }

    // No less than it takes in a record batch, so that a request makes at most one per partition.
    std::size_t weight(const Message& message) const override {
        constexpr std::size_t record_overhead = 128;
        constexpr std::size_t header_overhead = 10;
        std::size_t bytes = record_overhead + message.key.value_or("").size() + Sink::weight(message);
        for (const Header& header : message.headers)
            bytes += header_overhead + header.name.size() + header.value.size();
        return bytes;
    }

    void send(const Batch& batch, Completion complete) override {
        if (!is_kafka_topic_name(batch.topic)) {
            complete({Outcome::rejected("the event's topic is not a valid Kafka topic name: use up to 249 "
                                        "letters, digits, dots, hyphens and underscores",
                                        std::string(batch.topic))});
            return;
        }
        if (!timer_.running())
            timer_.start(inspection_interval);
        prepare(batch.suspect ? single_ : main_).send(batch, std::move(complete));
    }

    std::string_view stall() const override {
        for (const Role* role : {&main_, &single_})
            if (role->producer && !role->producer->stall().empty())
                return role->producer->stall();
        return {};
    }

private:
    struct Role {
        bool gapless;
        std::unique_ptr<KafkaProducer> producer = {};
        std::string credentials = {};
        Instant compared_at = {};
    };

    KafkaProducer& prepare(Role& role) {
        // Replacing a busy producer completes its requests, which must then go before this one.
        if (role.producer && role.producer->idle())
            retire_if_useless(role);
        if (role.producer)
            return *role.producer;

        role.credentials = properties_.credentials();
        KafkaConf conf = properties_.make_conf();
        if (role.gapless) {
            adapt_batch_bytes();
            set_property(*conf, "enable.gapless.guarantee", "true");
            set_property(*conf, "batch.size", std::to_string(batch_bytes_));
        } else {
            set_property(*conf, "linger.ms", "0");
        }
        role.producer = std::make_unique<KafkaProducer>(loop_, std::move(conf));
        return *role.producer;
    }

    void inspect() {
        for (Role* role : {&main_, &single_}) {
            if (role->producer)
                retire_if_useless(*role);
            if (role->producer && !role->producer->idle())
                timer_.start(inspection_interval);
        }
    }

    void retire_if_useless(Role& role) {
        const KafkaProducer& producer = *role.producer;
        // One that is delivering keeps its connections, and so its old credentials, for now.
        const bool replaceable = producer.idle() || !producer.stall().empty();
        if (!producer.dead() && !(replaceable && (producer.outdated() || credentials_changed(role))))
            return;
        if (role.gapless)
            overflowed_ = role.producer->take_overflow();
        role.producer.reset();
    }

    // A batch that was too large although none of its events is shows a topic's limit to be below ours.
    void adapt_batch_bytes() {
        const bool event_at_fault = single_.producer && single_.producer->take_overflow();
        if (std::exchange(overflowed_, false) && !event_at_fault && batch_bytes_ > smallest_batch_bytes)
            batch_bytes_ /= 4;
    }

    bool credentials_changed(Role& role) {
        const Instant now = Clock::now();
        if (now - role.compared_at < inspection_interval)
            return false;
        role.compared_at = now;
        try {
            return properties_.credentials() != role.credentials;
        } catch (const Error&) {
            return false; // perhaps in mid-rotation; the old ones may still work
        }
    }

    EventLoop& loop_;
    KafkaProperties properties_;
    std::size_t batch_size_;
    std::size_t batch_bytes_;
    bool overflowed_ = false;
    EventLoop::Timer timer_;
    Role main_{.gapless = true};
    Role single_{.gapless = false};
};

} // namespace

std::string check_kafka_sink(std::string_view options) {
    const KafkaProperties properties(options);
    properties.check_together();
    return properties.public_json();
}

std::unique_ptr<Sink> make_kafka_sink(const SinkContext& context, std::string_view options) {
    return std::make_unique<KafkaSink>(context, options);
}

} // namespace outbox
