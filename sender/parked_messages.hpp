#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "sender/backoff.hpp"
#include "sender/topic_queue.hpp"

namespace outbox {

// The messages of one topic that have failed, and are retried one by one beside its other traffic. To their
// TopicQueue they are still in flight, so the later messages of their keys wait.
//
// Each has a backoff of its own. They also share one, which only a success of the topic ends: in an outage
// they cost one request per delay, however many they are.
class ParkedMessages {
public:
    struct Parked {
        TopicQueue::Handle entry;
        std::uint64_t successes = 0; // the topic's, when it was parked
        Backoff backoff = Backoff();
    };

    // Adds one whose request has just failed.
    void add(Parked parked, Instant now, const Outcome& failure);
    // When one with a number up to `last` may be sent, given that `most` may be in flight; or `never`.
    Instant start_time(std::uint64_t last, std::size_t most) const;
    // The one that start_time() was about. It is in flight until land().
    Parked take(std::uint64_t last);
    void land(Instant now, bool has_failed);
    // Some request of the topic has succeeded.
    void note_success();

    // The cause of the latest failure, while any is in flight or may be sent; else empty.
    std::string_view cause(std::uint64_t last) const;
    // The number of the one that start_time() was about.
    std::uint64_t next_number(std::uint64_t last) const { return next(last)->second.entry->message.number; }

private:
    using ByTime = std::multimap<Instant, Parked>;

    ByTime::const_iterator next(std::uint64_t last) const;

    ByTime waiting_;
    std::size_t in_flight_ = 0;
    Backoff backoff_;
    bool is_failing_ = false;
    std::string last_cause_;
};

} // namespace outbox
