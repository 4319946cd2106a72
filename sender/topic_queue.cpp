#include "sender/topic_queue.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace outbox {

void TopicQueue::add(std::list<Entry>& source) {
    const auto entry = source.begin();
    if (entry->message.key && ordering_ != Ordering::pipelined)
        entry->lane = &lanes_[std::string(*entry->message.key)];

    std::list<Entry>& home = entry->lane != nullptr ? entry->lane->entries : unordered_;
    if (entry->lane == nullptr || home.empty())
        arrived_.push_back(entry);
    home.splice(home.end(), source, entry);
}

TopicQueue::Handle TopicQueue::oldest() const {
    if (released_.empty() ||
        (!arrived_.empty() && arrived_.front()->message.number < released_.begin()->first))
        return arrived_.front();
    return released_.begin()->second;
}

std::vector<TopicQueue::Handle> TopicQueue::take(const SinkLimits& limits, std::uint64_t last) {
    const std::size_t batch_limit = next()->batch_limit;
    const std::size_t most = std::max<std::size_t>(std::min(limits.messages, batch_limit), 1);
    std::vector<Handle> taken;
    std::vector<std::uint64_t> followers; // ready for this request only, behind an entry of their key
    std::size_t bytes = 0;

    while (next() != nullptr && taken.size() < most) {
        const auto entry = oldest();
        const std::uint64_t number = entry->message.number;
        bytes += entry->weight;
        if (!taken.empty() && (bytes > limits.bytes || number > last || entry->batch_limit != batch_limit))
            break;
        if (released_.erase(number) == 0)
            arrived_.pop_front();
        taken.push_back(entry);
        if (entry->lane == nullptr)
            continue;

        ++entry->lane->in_flight;
        const auto follower = std::next(entry);
        if (ordering_ == Ordering::request_per_key && follower != entry->lane->entries.end()) {
            release(follower);
            followers.push_back(follower->message.number);
        }
    }
    for (const std::uint64_t number : followers)
        released_.erase(number);
    return taken;
}

TopicQueue::Handle TopicQueue::take_newest() {
    Handle entry;
    if (released_.empty() ||
        (!arrived_.empty() && arrived_.back()->message.number > released_.rbegin()->first)) {
        entry = arrived_.back();
        arrived_.pop_back();
    } else {
        entry = released_.extract(std::prev(released_.end())).mapped();
    }
    if (entry->lane != nullptr)
        ++entry->lane->in_flight;
    return entry;
}

TopicQueue::Handle TopicQueue::take_any(std::size_t random) {
    const auto index = static_cast<std::ptrdiff_t>(random % (arrived_.size() + released_.size()));
    Handle entry;
    if (index < std::ssize(arrived_)) {
        entry = *(arrived_.begin() + index);
        arrived_.erase(arrived_.begin() + index);
    } else {
        entry = released_.extract(std::next(released_.begin(), index - std::ssize(arrived_))).mapped();
    }
    if (entry->lane != nullptr)
        ++entry->lane->in_flight;
    return entry;
}

void TopicQueue::put_back(Handle entry) {
    if (entry->lane == nullptr)
        release(entry);
    else
        land(*entry->lane);
}

void TopicQueue::remove(Handle entry, std::list<Entry>& destination) {
    Lane* lane = std::exchange(entry->lane, nullptr);
    destination.splice(destination.begin(), lane != nullptr ? lane->entries : unordered_, entry);
    if (lane == nullptr)
        return;
    if (lane->entries.empty())
        lanes_.erase(std::string(entry->message.key.value_or("")));
    else
        land(*lane);
}

void TopicQueue::land(Lane& lane) {
    if (--lane.in_flight == 0)
        release(lane.entries.begin());
}

} // namespace outbox
