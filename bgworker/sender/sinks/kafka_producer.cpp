#include "bgworker/sender/sinks/kafka_producer.hpp"

#include <cstdint>

#include <sys/eventfd.h>

#include "bgworker/sender/sinks/kafka_errors.hpp"
#include "bgworker/sender/sinks/kafka_threads.hpp"

namespace outbox {
namespace {

// How long a request may go without progress before it counts as an outage.
constexpr Duration patience{4000};
constexpr Duration patience_after_error{1000};
// After a fatal error, for the answers to what is on the wire.
constexpr Duration longest_wind_down{2000};
constexpr Duration wind_down_interval{10};

using Event = std::unique_ptr<rd_kafka_event_t, KafkaDeleter<rd_kafka_event_destroy>>;

rd_kafka_headers_t* make_headers(const std::vector<Header>& headers) {
    rd_kafka_headers_t* made = rd_kafka_headers_new(headers.size());
    for (const auto& [name, value, is_null] : headers)
        rd_kafka_header_add(made, name.data(), static_cast<ssize_t>(name.size()),
                            is_null ? nullptr : value.data(),
                            static_cast<ssize_t>(is_null ? 0 : value.size()));
    return made;
}

} // namespace

KafkaProducer::KafkaProducer(EventLoop& loop, KafkaConf conf)
    : loop_(loop), wakeup_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      wind_down_timer_(loop, [this] { wind_down(); }) {
    if (!wakeup_)
        throw system_failure("create an event descriptor");
    rd_kafka_conf_set_events(conf.get(), RD_KAFKA_EVENT_DR | RD_KAFKA_EVENT_ERROR);
    tame_kafka_threads(*conf);
    client_ = make_producer(std::move(conf));

    events_.reset(rd_kafka_queue_get_main(client_.get()));
    const eventfd_t one = 1;
    rd_kafka_queue_io_event_enable(events_.get(), wakeup_.get(), &one, sizeof one);
    loop_.watch(wakeup_.get(), POLLIN, [this](short) { serve_events(); });
    serve_events(); // only an empty queue wakes us
}

KafkaProducer::~KafkaProducer() {
    const rd_kafka_resp_err_t fatal = fatal_error();
    const std::string cause(stall());
    loop_.unwatch(wakeup_.get());
    rd_kafka_queue_io_event_enable(events_.get(), -1, nullptr, 0);
    rd_kafka_purge(client_.get(), RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT);
    while (const Event discarded{rd_kafka_queue_poll(events_.get(), 0)}) {
    }
    events_.reset();
    for (auto& [name, topic] : topics_)
        topic.handle.reset();
    client_.reset(); // only now does nothing point into the messages

    while (!requests_.empty()) {
        Request& request = requests_.front();
        const Outcome outcome =
            cause.empty() ? kafka_outcome(RD_KAFKA_RESP_ERR__PURGE_INFLIGHT, fatal, request.batch->topic)
                          : Outcome::retry(cause);
        for (std::size_t i = 0; i < request.slots.size(); ++i)
            if (request.slots[i].awaited)
                set_outcome(request, i, outcome);
        finish(requests_.begin());
    }
}

KafkaProducer::Topic& KafkaProducer::find_topic(std::string_view name) {
    if (const auto found = topics_.find(name); found != topics_.end())
        return found->second;
    const std::string terminated(name);
    Topic topic;
    topic.handle.reset(rd_kafka_topic_new(client_.get(), terminated.c_str(), nullptr));
    if (!topic.handle)
        throw Error(sqlstate::system_error,
                    kafka_outcome(rd_kafka_last_error(), RD_KAFKA_RESP_ERR_NO_ERROR, name).cause);
    return topics_.emplace(terminated, std::move(topic)).first->second;
}

void KafkaProducer::send(const Batch& batch, Sink::Completion complete) {
    Topic& topic = find_topic(batch.topic);
    if (topic.closed) {
        complete({Outcome::again()});
        return;
    }
    if (requests_.empty())
        progress_at_ = Clock::now();
    const std::size_t size = batch.messages.size();
    const auto request = requests_.insert(
        requests_.end(), {&batch, &topic, std::move(complete), std::vector<Slot>(size), {}, 0});
    ++topic.requests;
    // A broker accepts any first sequence number, so a second batch could pass a rejected first one.
    topic.closed = !topic.established;

    bool stopped = false;
    for (std::size_t i = 0; i < size; ++i) {
        Slot& slot = request->slots[i];
        slot.request = request;
        if (stopped) {
            set_outcome(*request, i, Outcome::again());
        } else if (const auto error = produce(topic, *batch.messages[i], slot)) {
            stopped = refuse(*request, i, error);
        } else {
            slot.awaited = true;
            ++request->awaited;
        }
    }
    topic.closed = topic.closed || stopped;
    if (request->awaited == 0)
        finish(request);
}

rd_kafka_resp_err_t KafkaProducer::produce(const Topic& topic, const Message& message, Slot& slot) {
    // The library would take -1 to mean any partition, and a broker to mean no time.
    if (message.partition.value_or(0) < 0 || message.timestamp.value_or(0) < 0)
        return RD_KAFKA_RESP_ERR__BAD_MSG;
    const std::string_view key = message.key.value_or(std::string_view());
    const std::string_view body = message.body.value_or(std::string_view());
    rd_kafka_headers_t* headers = message.headers.empty() ? nullptr : make_headers(message.headers);

    const rd_kafka_resp_err_t error = rd_kafka_producev(
        client_.get(), RD_KAFKA_V_RKT(topic.handle.get()), RD_KAFKA_V_KEY(key.data(), key.size()),
        RD_KAFKA_V_VALUE(const_cast<char*>(body.data()), body.size()), RD_KAFKA_V_HEADERS(headers),
        RD_KAFKA_V_PARTITION(message.partition.value_or(RD_KAFKA_PARTITION_UA)),
        RD_KAFKA_V_TIMESTAMP(message.timestamp.value_or(0)), RD_KAFKA_V_OPAQUE(&slot), RD_KAFKA_V_END);
    if (error != RD_KAFKA_RESP_ERR_NO_ERROR && headers != nullptr)
        rd_kafka_headers_destroy(headers);
    return error;
}

// For a message that the library did not take. Returns whether later ones must wait for it.
bool KafkaProducer::refuse(Request& request, std::size_t index, rd_kafka_resp_err_t error) {
    const Message& message = *request.batch->messages[index];
    if (error == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE) {
        set_outcome(
            request, index,
            Outcome::rejected("the event is too large for the sink's message.max.bytes",
                              "its body has " + std::to_string(message.body.value_or("").size()) + " bytes"));
        return message.hold_if_rejected;
    }
    if (error == RD_KAFKA_RESP_ERR__BAD_MSG) {
        set_outcome(request, index, Outcome::rejected("the event's partition or timestamp is negative"));
        return message.hold_if_rejected;
    }
    if (error == RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION && message.partition) {
        // The library answered from memory. Only a new producer, which must ask a broker, may condemn it.
        outdated_ = true;
        set_outcome(request, index,
                    request.batch->suspect ? Outcome::again() : kafka_outcome(error, fatal_error(), message));
        return true;
    }
    const bool room_will_come =
        error == RD_KAFKA_RESP_ERR__QUEUE_FULL && (request.awaited > 0 || requests_.size() > 1);
    set_outcome(request, index,
                room_will_come ? Outcome::again() : kafka_outcome(error, fatal_error(), message.topic));
    return true;
}

void KafkaProducer::set_outcome(Request& request, std::size_t index, Outcome outcome) {
    request.outcomes.resize(request.slots.size());
    request.outcomes[index] = std::move(outcome);
}

void KafkaProducer::finish(RequestHandle request) {
    if (--request->topic->requests == 0)
        request->topic->closed = false;
    if (request->outcomes.empty())
        request->outcomes.push_back(Outcome::delivered());
    request->complete(request->outcomes);
    requests_.erase(request);
}

void KafkaProducer::serve_events() {
    eventfd_t wakeups = 0;
    eventfd_read(wakeup_.get(), &wakeups);
    while (const Event event{rd_kafka_queue_poll(events_.get(), 0)}) {
        if (rd_kafka_event_type(event.get()) == RD_KAFKA_EVENT_ERROR) {
            on_error(*event);
        } else if (rd_kafka_event_type(event.get()) == RD_KAFKA_EVENT_DR) {
            bool oldest_moved = false;
            while (const rd_kafka_message_t* report = rd_kafka_event_message_next(event.get())) {
                oldest_moved |= static_cast<Slot*>(report->_private)->request == requests_.begin();
                on_report(*report);
            }
            if (oldest_moved)
                progress_at_ = Clock::now();
        }
    }
}

void KafkaProducer::on_report(const rd_kafka_message_t& report) {
    Slot& slot = *static_cast<Slot*>(report._private);
    Request& request = *slot.request;
    slot.awaited = false;
    if (report.err == RD_KAFKA_RESP_ERR_NO_ERROR) {
        request.topic->established = true;
        if (slot.request == requests_.begin())
            connection_error_ = RD_KAFKA_RESP_ERR_NO_ERROR;
    } else {
        request.topic->closed = true;
        overflowed_ = overflowed_ || report.err == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE ||
                      report.err == RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE;
        const auto index = static_cast<std::size_t>(&slot - request.slots.data());
        set_outcome(request, index,
                    kafka_outcome(report.err, fatal_error(), *request.batch->messages[index]));
    }
    if (--request.awaited == 0)
        finish(slot.request);
}

void KafkaProducer::on_error(rd_kafka_event_t& event) {
    const rd_kafka_resp_err_t error = rd_kafka_event_error(&event);
    if (fatal_error() != RD_KAFKA_RESP_ERR_NO_ERROR) {
        give_up_at_ = std::min(give_up_at_, Clock::now() + longest_wind_down);
        wind_down();
    } else if (error != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN && error != connection_error_) {
        // Of one kind only the first is kept, or brokers would take turns in the log.
        connection_error_ = error;
        connection_cause_ = kafka_connection_cause(rd_kafka_event_error_string(&event));
    }
}

// Requests that fail after a fatal error return to the library's queue, where they would stay for ever.
void KafkaProducer::wind_down() {
    if (dead())
        return;
    rd_kafka_purge(client_.get(), RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_NON_BLOCKING);
    wind_down_timer_.start(wind_down_interval);
}

rd_kafka_resp_err_t KafkaProducer::fatal_error() const {
    return rd_kafka_fatal_error(client_.get(), nullptr, 0);
}

bool KafkaProducer::dead() const {
    return fatal_error() != RD_KAFKA_RESP_ERR_NO_ERROR && (idle() || Clock::now() >= give_up_at_);
}

std::string_view KafkaProducer::stall() const {
    const bool explained = connection_error_ != RD_KAFKA_RESP_ERR_NO_ERROR;
    if (idle() || Clock::now() - progress_at_ < (explained ? patience_after_error : patience))
        return {};
    if (explained)
        return connection_cause_;
    return "Kafka does not acknowledge events: a broker is unresponsive, or a partition lacks its leader or "
           "enough replicas";
}

} // namespace outbox
