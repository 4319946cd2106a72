#pragma once

#include <optional>
#include <string>

#include "engine/delivery/interfaces.hpp"

namespace outbox {

// Stands for an event type where its text would cost too much. It is stored, so it must not change.
std::uint32_t hash_of_type(std::string_view event_type);

// The last event that a stream has skipped, or the last that it has made a dead letter, for
// outbox.diagnose(). The trouble counts as ongoing until a later event of the same type is delivered. So if
// every "invoice" is rejected while "order" flows, it stays; after one stray bad invoice, the next clears it.
class LastBadEvent {
public:
    LastBadEvent(OnError action, const DeliveryHost& host, PolicyStore& store)
        : action_(action), host_(host), store_(store) {}

    // Takes over from the stream's previous relay, given the result of PolicyStore::take_over().
    void resume(const std::map<OnError, std::uint32_t>& ongoing);

    // The numbers are those of the window.
    void note(std::uint64_t number, std::uint32_t type_hash, std::string_view cause);
    void note_delivery(std::uint64_t number, std::uint32_t type_hash) {
        if (is_ongoing_ && type_hash == type_hash_ && number >= number_) {
            is_ongoing_ = false;
            has_changed_ = true;
        }
    }

    // At most once a second, so that a flood of bad events does not become one of commits.
    bool is_due() const { return has_changed_ && host_.now() >= next_store_; }
    // Commits what has changed, in a transaction of its own.
    void store();

private:
    OnError action_;
    const DeliveryHost& host_;
    PolicyStore& store_;
    std::uint64_t number_ = 0;
    std::uint32_t type_hash_ = 0;
    std::optional<std::string> unstored_cause_;
    bool is_ongoing_ = false;
    bool has_changed_ = false;
    Instant next_store_;
};

} // namespace outbox
