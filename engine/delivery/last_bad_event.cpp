#include "engine/delivery/last_bad_event.hpp"

#include <cstring>

namespace outbox {

// It runs for every event, so it takes eight bytes at a time.
std::uint32_t hash_of_type(std::string_view event_type) {
    std::uint64_t hash = event_type.size();
    const auto mix = [&](std::uint64_t word) {
        hash = (hash ^ word) * 0x9E3779B97F4A7C15;
        hash ^= hash >> 32;
    };
    std::uint64_t word = 0;
    for (; event_type.size() >= sizeof word; event_type.remove_prefix(sizeof word)) {
        std::memcpy(&word, event_type.data(), sizeof word);
        mix(word);
    }
    word = 0;
    for (const char byte : event_type)
        word = word << 8 | static_cast<unsigned char>(byte);
    mix(word);
    return static_cast<std::uint32_t>(hash);
}

void LastBadEvent::resume(const std::map<OnError, std::uint32_t>& ongoing) {
    if (const auto stored = ongoing.find(action_); stored != ongoing.end()) {
        type_hash_ = stored->second;
        is_ongoing_ = true;
    }
}

void LastBadEvent::note(std::uint64_t number, std::uint32_t type_hash, std::string_view cause) {
    number_ = number;
    type_hash_ = type_hash;
    unstored_cause_ = cause;
    is_ongoing_ = true;
    has_changed_ = true;
}

void LastBadEvent::store() {
    if (!has_changed_)
        return;
    store_.store_last_bad_event(action_, unstored_cause_, type_hash_, is_ongoing_);
    unstored_cause_.reset();
    has_changed_ = false;
    next_store_ = host_.now() + std::chrono::seconds(1);
}

} // namespace outbox
