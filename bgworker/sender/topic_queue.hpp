#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <list>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "bgworker/sender/sink.hpp"

namespace outbox {

// The unanswered messages of one topic, and which of them may be sent without breaking a key's order.
// Each operation costs a logarithm per message that it touches.
class TopicQueue {
public:
    struct Entry;
    using Handle = std::list<Entry>::iterator;

    // The entries of one key. Only the first is ever ready, and only while none is in flight.
    struct Lane {
        std::list<Entry> entries;
        std::size_t in_flight = 0;
    };

    struct Entry {
        static constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

        bool suspect() const { return batch_limit != unlimited; }

        std::string fields; // the frame that `message` views
        Message message;
        std::size_t batch_limit = unlimited; // lowered while a bad message is searched for
        Lane* lane = nullptr;
    };

    explicit TopicQueue(Ordering ordering) : ordering_(ordering) {}

    // Takes the one entry of `arrival`, whose number is the highest so far.
    void add(std::list<Entry>& arrival);

    bool empty() const { return unordered_.empty() && lanes_.empty(); }
    // The oldest entry that may be sent, if any.
    const Entry* next() const { return ready_.empty() ? nullptr : &*ready_.begin()->second; }

    // A request that starts with next(), and has no number above `last`. Its entries are then in flight.
    std::vector<Handle> take(const Sink& sink, const SinkLimits& limits, std::uint64_t last);
    // Each ends an entry's flight.
    void put_back(Handle entry);
    void remove(Handle entry);

private:
    void make_ready(Handle entry) { ready_.emplace_hint(ready_.end(), entry->message.number, entry); }
    void land(Lane& lane);

    Ordering ordering_;
    std::list<Entry> unordered_; // those without a key, or all if the sink keeps the order
    std::unordered_map<std::string, Lane> lanes_;
    std::map<std::uint64_t, Handle> ready_;
};

} // namespace outbox
