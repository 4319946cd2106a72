#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <limits>
#include <list>
#include <map>
#include <memory_resource>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "sender/sinks/sink.hpp"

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

        explicit Entry(std::pmr::memory_resource& memory) : fields(&memory) {}

        bool suspect() const { return batch_limit != unlimited; }

        std::pmr::string fields; // the frame that `message` views
        Message message;
        std::size_t weight = 0;
        std::size_t batch_limit = unlimited; // lowered while a bad message is searched for
        unsigned failures = 0;               // requests in which it met an outage
        Lane* lane = nullptr;
    };

    explicit TopicQueue(Ordering ordering) : ordering_(ordering) {}

    // Takes the first entry of `source`, whose number is the highest so far.
    void add(std::list<Entry>& source);

    bool empty() const { return unordered_.empty() && lanes_.empty(); }
    // The oldest entry that may be sent, if any.
    const Entry* next() const { return arrived_.empty() && released_.empty() ? nullptr : &*oldest(); }

    // A request that starts with next(), and has no number above `last`. Its entries are then in flight.
    std::vector<Handle> take(const SinkLimits& limits, std::uint64_t last);
    // A request of the newest entry that may be sent, of which there must be one.
    Handle take_newest();
    // The same for any of those entries, which `random` chooses.
    Handle take_any(std::size_t random);
    // Each ends an entry's flight. One that is removed becomes the first of `destination`.
    void put_back(Handle entry);
    void remove(Handle entry, std::list<Entry>& destination);

private:
    Handle oldest() const;
    void release(Handle entry) { released_.emplace(entry->message.number, entry); }
    void land(Lane& lane);

    Ordering ordering_;
    std::list<Entry> unordered_; // those without a key, or all if the sink keeps the order
    std::unordered_map<std::string, Lane> lanes_;
    // The entries that are ready: since they arrived, which is the cheap and common case, or since later.
    std::deque<Handle> arrived_;
    std::map<std::uint64_t, Handle> released_;
};

} // namespace outbox
