#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/message.hpp"
#include "sender/clock.hpp"

namespace outbox {

// What the dispatcher must do to keep the messages of one topic and key in order.
enum class Ordering {
    // A request can half fail: at most one message per key is in flight.
    message_per_key,
    // A request is stored whole and in order, or not at all: a key is in at most one request in flight.
    request_per_key,
    // The sink keeps order across requests, and once a message fails stores no later one of its key.
    pipelined,
};

struct SinkLimits {
    std::size_t messages = 1; // per request; the sink applies SinkContext::batch_size
    std::size_t bytes = 0;    // per request, by Sink::weight(); a heavier message is sent by itself
    std::size_t requests = 1; // in flight, over all topics
    Ordering ordering = Ordering::message_per_key; // the only limit that must never change
    // Behind a small request in flight, messages gather for up to this long.
    Duration linger{};
};

// A `cause` reaches the log and pg_monitor, so it holds no secret and nothing of an event. Keep it the same
// from one attempt to the next: every change is logged. A `detail` may quote the event.
struct Outcome {
    enum class Kind { delivered, again, retry, rejected, split };

    static Outcome delivered() { return {}; }
    // Not stored, only because another message failed: sent again with no delay of its own.
    static Outcome again() { return {Kind::again, {}, {}, {}}; }
    // An outage. The topic backs off, for at least `after`.
    static Outcome retry(std::string cause, Duration after = {}) {
        return {Kind::retry, std::move(cause), {}, after};
    }
    // As retry(), but the fault may lie with this message or its topic alone, as with a missing topic or an
    // HTTP 500. If it lasts, the status names the event and skip_event() takes it. on_error never does.
    static Outcome failed(std::string cause, Duration after = {}) {
        return {Kind::retry, std::move(cause), {}, after, true};
    }
    // This message can never be accepted.
    static Outcome rejected(std::string cause, std::string detail = {}) {
        return {Kind::rejected, std::move(cause), std::move(detail), {}};
    }
    // Some message is bad, or the request too large. The dispatcher narrows it down, and rejects a message
    // that gets this answer by itself.
    static Outcome split(std::string cause, std::string detail = {}) {
        return {Kind::split, std::move(cause), std::move(detail), {}};
    }

    Kind kind = Kind::delivered;
    std::string cause;
    std::string detail;
    Duration after{};
    bool may_be_specific = false; // made by failed()
};

// One request: messages of one topic, by rising number. It and they stay valid until it is completed.
struct Batch {
    std::string_view topic;
    std::vector<const Message*> messages;
    bool suspect = false; // it follows a split or a rejection, and nothing else of its topic is in flight
    // What the relay took the topic to be when it wrote the messages; empty if its format does not ask.
    std::string_view written_for = {};
    std::uint64_t newest_number = 0; // of all messages that the sender had when this request started
};

struct TopicDescription {
    std::string properties = "{}"; // a JSON object
    std::string failure;           // if not empty, the cause of an outage
    Duration retry_after{};
    bool may_be_specific = false; // as in Outcome
};

// A destination. It never retries, sleeps or waits for the network: it joins the EventLoop it was made with.
// Each callback is called exactly once, from within the call or later from the loop, and never calls back
// into the sink. Throwing instead of calling it counts as an outage whose cause is the exception's text.
class Sink {
public:
    // An outcome for each message, by position, or a single one for them all.
    using Completion = std::function<void(const std::vector<Outcome>&)>;
    using Described = std::function<void(const TopicDescription&)>;

    Sink() = default;
    Sink(const Sink&) = delete;
    Sink& operator=(const Sink&) = delete;
    virtual ~Sink() = default;

    virtual SinkLimits limits() const = 0;
    // What a message adds to a request, in bytes.
    virtual std::size_t weight(const Message& message) const {
        return message.body ? message.body->size() : 0;
    }
    virtual void send(const Batch& batch, Completion complete) = 0;
    // `topic` stays valid for as long as the sink.
    virtual void describe(std::string_view /*topic*/, Described described) { described({}); }
    // Why requests in flight make no progress, for a sink whose library retries by itself; else empty.
    virtual std::string_view stall() const { return {}; }
};

} // namespace outbox
