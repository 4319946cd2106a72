#pragma once

#include <deque>
#include <string>

#include "decoder/stored_event.hpp"

namespace outbox {

struct DeadLetter {
    StoredEvent event;
    std::string_view cause;     // never quotes the event
    std::string_view detail;    // may
    bool is_to_forward = false; // to the dead_letter_topic
    bool is_new = false;        // and not a letter whose redrive has failed
};

// Rejections arrive inside decoding or a table scan, where they cannot be committed. They wait in memory,
// and neither the slot nor a cursor may pass them until store() has committed them.
class DeadLetterSpool {
public:
    explicit DeadLetterSpool(std::string slot_name) : slot_name_(std::move(slot_name)) {}

    void add(const DeadLetter& letter);
    bool is_empty() const { return records_.empty(); }
    // Whether store() would fill its transaction.
    bool has_batch() const;
    // Whether more would take too much memory, or too long to store at a shutdown.
    bool is_full() const;

    struct Stored {
        std::uint64_t count = 0;
        std::uint64_t new_letters = 0;
        bool any_to_forward = false;
        std::string last_cause;
    };
    // Commits the next batch, in a transaction of its own.
    Stored store();

private:
    std::string slot_name_;
    std::deque<std::string> records_;
    std::size_t bytes_ = 0;
};

} // namespace outbox
