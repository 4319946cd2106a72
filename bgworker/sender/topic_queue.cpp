#include "bgworker/sender/topic_queue.hpp"

#include <algorithm>
#include <iterator>

namespace outbox {

void TopicQueue::add(std::list<Entry>& arrival) {
    const auto entry = arrival.begin();
    if (entry->message.key && ordering_ != Ordering::pipelined)
        entry->lane = &lanes_[std::string(*entry->message.key)];

    std::list<Entry>& home = entry->lane != nullptr ? entry->lane->entries : unordered_;
    if (entry->lane == nullptr || home.empty())
        make_ready(entry);
    home.splice(home.end(), arrival);
}

std::vector<TopicQueue::Handle> TopicQueue::take(const Sink& sink, const SinkLimits& limits,
                                                 std::uint64_t last) {
    const std::size_t batch_limit = next()->batch_limit;
    const std::size_t most = std::max<std::size_t>(std::min(limits.messages, batch_limit), 1);
    std::vector<Handle> taken;
    std::vector<std::uint64_t> followers; // ready for this request only, behind an entry of their key
    std::size_t bytes = 0;

    while (!ready_.empty() && taken.size() < most) {
        const auto [number, entry] = *ready_.begin();
        bytes += sink.weight(entry->message);
        if (!taken.empty() && (bytes > limits.bytes || number > last || entry->batch_limit != batch_limit))
            break;
        ready_.erase(ready_.begin());
        taken.push_back(entry);
        if (entry->lane == nullptr)
            continue;

        ++entry->lane->in_flight;
        const auto follower = std::next(entry);
        if (ordering_ == Ordering::request_per_key && follower != entry->lane->entries.end()) {
            make_ready(follower);
            followers.push_back(follower->message.number);
        }
    }
    for (const std::uint64_t number : followers)
        ready_.erase(number);
    return taken;
}

void TopicQueue::put_back(Handle entry) {
    if (entry->lane == nullptr)
        make_ready(entry);
    else
        land(*entry->lane);
}

void TopicQueue::remove(Handle entry) {
    Lane* lane = entry->lane;
    if (lane == nullptr) {
        unordered_.erase(entry);
    } else if (lane->entries.size() == 1) {
        lanes_.erase(std::string(entry->message.key.value_or("")));
    } else {
        lane->entries.erase(entry);
        land(*lane);
    }
}

void TopicQueue::land(Lane& lane) {
    if (--lane.in_flight == 0)
        make_ready(lane.entries.begin());
}

} // namespace outbox
