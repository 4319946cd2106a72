#pragma once

#include <string>

#include "bgworker/worker.hpp"

namespace outbox {

// Stands for an event type where its text would cost too much. The same in every process.
std::uint32_t hash_of_type(std::string_view event_type);

// The last event that a stream has skipped, or the last that it has made a dead letter, for
// outbox.diagnose(). Until a later event of its type is delivered, the trouble counts as ongoing: that tells
// a type of which nothing arrives from one with a stray bad event, however well other types flow.
class LastBadEvent {
public:
    // `on_error` is "skip" or "dead_letter".
    LastBadEvent(std::string slot_name, const char* on_error)
        : slot_name_(std::move(slot_name)), on_error_(on_error) {}

    // Inside a transaction. Takes over from the stream's previous relay.
    void load();

    // The numbers are those of the window.
    void note(std::uint64_t number, std::uint32_t type_hash, std::string_view cause);
    void note_delivery(std::uint64_t number, std::uint32_t type_hash) {
        if (is_ongoing_ && type_hash == type_hash_ && number >= number_) {
            is_ongoing_ = false;
            has_changed_ = true;
        }
    }

    // At most once a second, so that a flood of bad events does not become one of commits.
    bool is_due() const { return has_changed_ && worker::Clock::now() >= next_store_; }
    // Commits what has changed, in a transaction of its own.
    void store();

private:
    std::string slot_name_;
    const char* on_error_;
    std::uint64_t number_ = 0;
    std::uint32_t type_hash_ = 0;
    std::optional<std::string> unstored_cause_;
    bool is_ongoing_ = false;
    bool has_changed_ = false;
    worker::Clock::time_point next_store_;
};

} // namespace outbox
