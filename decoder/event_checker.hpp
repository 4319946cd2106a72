#pragma once

#include <deque>
#include <string_view>

#include "common/buffer.hpp"
#include "engine/event.hpp"
#include "engine/stored_event.hpp"

namespace outbox {

// Turns what a row holds into an event that formats can trust.
class EventChecker {
public:
    // The result lasts until the next call, and views `stored`. Throws BadEvent.
    const Event& check(const StoredEvent& stored);

    // Whether an outbox's text payload may be any text, as with Debezium.
    bool takes_text = false;

private:
    void check_json(const StoredEvent& stored);
    std::string_view utf8(std::string_view server_text);
    std::string_view unquoted(std::string_view json_string);
    Buffer& fresh_buffer();
    void convert(const StoredEvent& stored);
    const RowChange* convert(const RowChange& stored);
    void split_headers(std::string_view object);

    Event event_;
    RowChange change_;
    std::deque<Buffer> buffers_;
    std::size_t buffers_used_ = 0;
};

} // namespace outbox
