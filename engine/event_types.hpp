#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/event.hpp"

namespace outbox {

// `order.{op}` as order.created, order.updated, order.deleted or order.snapshot.
std::string expand_event_type(std::string_view event_type, Op op);

// `*` matches any run of characters, and `?` any one.
bool glob_matches(std::string_view pattern, std::string_view text);

// The event types that a stream or a client of the plugin asks for.
class EventTypePatterns {
public:
    EventTypePatterns() = default;
    // Comma-separated, with or without an array's braces. Throws Error if there is none.
    explicit EventTypePatterns(std::string_view list);

    bool match(std::string_view event_type) const;
    // Whether it lists each pattern of the other.
    bool includes(const EventTypePatterns& other) const;
    std::string text() const;
    bool operator==(const EventTypePatterns&) const = default;

private:
    std::vector<std::string> patterns_ = {"*"};
};

} // namespace outbox
