#pragma once

#include "pg/server.hpp"

#include "decoder/stored_event.hpp"

extern "C" {
#include "storage/fd.h"
}

namespace outbox {

struct DeadLetter {
    StoredEvent event;
    std::string_view cause;     // never quotes the event
    std::string_view detail;    // may
    bool is_to_forward = false; // to the dead_letter_topic
};

// Rejections arrive inside decoding, where nothing may be written to a table. They wait in a temporary
// file, and the slot must not pass them until store() has committed them.
class DeadLetterSpool {
public:
    explicit DeadLetterSpool(std::string slot_name) : slot_name_(std::move(slot_name)) {}

    void add(const DeadLetter& letter);
    bool is_empty() const { return stored_to_ == size_; }

    struct Stored {
        std::uint64_t count = 0;
        bool any_to_forward = false;
        std::string last_cause;
    };
    // Commits the next batch, in a transaction of its own.
    Stored store();

private:
    std::string read(off_t offset, std::size_t size) const;

    std::string slot_name_;
    File file_ = -1;
    off_t size_ = 0;
    off_t stored_to_ = 0;
};

} // namespace outbox
