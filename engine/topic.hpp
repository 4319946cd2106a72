#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/buffer.hpp"
#include "common/sink_traits.hpp"
#include "engine/event.hpp"

namespace outbox {

// The rule by which a sink with these options, a JSON object, cannot accept the topic; or nullptr.
const char* broken_topic_rule(std::string_view topic, const SinkTraits& sink, std::string_view sink_options);

// A stream's `topic`: text with {event_type}, {schema}, {table} and {op}.
class TopicTemplate {
public:
    // Throws Error if no event could give a name that this kind of sink accepts.
    TopicTemplate(std::string_view text, std::string_view sink_kind);

    // Lasts until the next call. Throws BadEvent if the sink could not accept it.
    std::string_view topic_of(const Event& event);
    // Whether the event's topic would be another if its operation were.
    bool names_op(const Event& event) const { return has_op_ || (has_type_ && event.type_names_op); }

private:
    using Field = std::string_view (*)(const Event&);
    struct Part {
        std::string literal;
        Field then = nullptr;
    };

    void expand(const Event& event);

    std::vector<Part> parts_;
    NameRule rule_;
    bool has_op_;
    bool has_type_;
    Buffer topic_;
    std::string last_valid_;
};

} // namespace outbox
