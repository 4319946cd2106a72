#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "bgworker/sender/descriptor.hpp"
#include "bgworker/sender/event_loop.hpp"
#include "bgworker/sender/sink.hpp"
#include "bgworker/sender/sinks/kafka_properties.hpp"

namespace outbox {

// One librdkafka producer, from its creation to its first fatal error. It copies no message body.
class KafkaProducer {
public:
    // Throws Error if the producer cannot be created.
    KafkaProducer(EventLoop& loop, KafkaConf conf);
    KafkaProducer(const KafkaProducer&) = delete;
    KafkaProducer& operator=(const KafkaProducer&) = delete;
    // Completes the requests that remain, so that they are sent again.
    ~KafkaProducer();

    void send(const Batch& batch, Sink::Completion complete);

    bool idle() const { return requests_.empty(); }
    // It has had a fatal error, and has nothing more to report.
    bool dead() const;
    // It has refused a partition, which may have been added since it learned about the topic.
    bool outdated() const { return outdated_; }
    // Why the oldest request makes no progress, or nothing.
    std::string_view stall() const;
    // Whether a broker has refused a batch for its size since the last call.
    bool take_overflow() { return std::exchange(overflowed_, false); }

private:
    struct Topic {
        std::unique_ptr<rd_kafka_topic_t, KafkaDeleter<rd_kafka_topic_destroy>> handle;
        std::size_t requests = 0;
        bool established = false; // the brokers know our sequence numbers
        bool closed = false;      // takes no request until those in flight have ended
    };

    struct Request;
    using RequestHandle = std::list<Request>::iterator;
    // A message's handle, which comes back with its delivery report.
    struct Slot {
        RequestHandle request;
        bool awaited = false;
    };
    struct Request {
        const Batch* batch = nullptr;
        Topic* topic = nullptr;
        Sink::Completion complete;
        std::vector<Slot> slots;
        std::vector<Outcome> outcomes; // empty as long as all is well
        std::size_t awaited = 0;
    };

    Topic& find_topic(std::string_view name);
    rd_kafka_resp_err_t produce(const Topic& topic, const Message& message, Slot& slot);
    bool refuse(Request& request, std::size_t index, rd_kafka_resp_err_t error);
    static void set_outcome(Request& request, std::size_t index, Outcome outcome);
    void finish(RequestHandle request);

    void serve_events();
    void on_report(const rd_kafka_message_t& report);
    void on_error(rd_kafka_event_t& event);
    void wind_down();
    rd_kafka_resp_err_t fatal_error() const;

    EventLoop& loop_;
    Descriptor wakeup_;
    KafkaClient client_;
    std::unique_ptr<rd_kafka_queue_t, KafkaDeleter<rd_kafka_queue_destroy>> events_;
    std::map<std::string, Topic, std::less<>> topics_;
    std::list<Request> requests_;
    EventLoop::Timer wind_down_timer_;

    Instant progress_at_;
    Instant give_up_at_ = never;
    rd_kafka_resp_err_t connection_error_ = RD_KAFKA_RESP_ERR_NO_ERROR;
    std::string connection_cause_;
    bool overflowed_ = false;
    bool outdated_ = false;
};

} // namespace outbox
