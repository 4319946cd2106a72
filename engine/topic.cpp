#include "engine/topic.hpp"

#include <algorithm>
#include <array>

#include "common/error.hpp"
#include "common/spelling.hpp"
#include "common/topic_names.hpp"

namespace outbox {
namespace {

struct Placeholder {
    std::string_view name;
    std::string_view (*value)(const Event&);
};

constexpr std::array<Placeholder, 4> placeholders = {{
    {"{event_type}", [](const Event& event) { return event.type; }},
    {"{schema}", [](const Event& event) { return event.source.schema; }},
    {"{table}", [](const Event& event) { return event.source.table; }},
    {"{op}", [](const Event& event) { return op_name(event.op); }},
}};

const Placeholder& find_placeholder(std::string_view name) {
    std::vector<std::string_view> names;
    for (const Placeholder& placeholder : placeholders) {
        if (placeholder.name == name)
            return placeholder;
        names.push_back(placeholder.name);
    }
    throw unknown_name("placeholder", name, names);
}

} // namespace

TopicTemplate::TopicTemplate(std::string_view text, std::string_view sink_kind) : sink_kind_(sink_kind) {
    for (std::string_view rest = text; !rest.empty();) {
        const std::size_t open = std::min(rest.find('{'), rest.size());
        const std::size_t end = std::min(rest.find('}', open), rest.size() - 1) + 1;
        parts_.push_back({std::string(rest.substr(0, open))});
        if (open < rest.size())
            parts_.back().then = find_placeholder(rest.substr(open, end - open)).value;
        rest.remove_prefix(end);
    }

    Event plainest;
    plainest.type = plainest.source.schema = plainest.source.table = "a";
    expand(plainest);
    if (const char* rule = broken_topic_rule(topic_.view(), sink_kind_))
        throw Error(sqlstate::invalid_parameter_value, "invalid topic " + in_quotes(text), rule);
}

std::string_view TopicTemplate::topic_of(const Event& event) {
    expand(event);
    if (topic_.view() != last_valid_ || last_valid_.empty()) {
        if (const char* rule = broken_topic_rule(topic_.view(), sink_kind_))
            throw BadEvent(std::string("the event's topic is not a valid name. ") + rule);
        last_valid_ = topic_.view();
    }
    return last_valid_;
}

void TopicTemplate::expand(const Event& event) {
    topic_.clear();
    for (const Part& part : parts_) {
        topic_.append(part.literal);
        if (part.then != nullptr)
            topic_.append(part.then(event));
    }
}

const char* broken_topic_rule(std::string_view name, std::string_view sink_kind) {
    if (sink_kind == "kafka" && !is_kafka_topic_name(name))
        return "A Kafka topic has 1 to 249 letters, digits, dots, underscores and hyphens.";
    if (sink_kind == "nakadi" && !is_nakadi_event_type(name))
        return "A Nakadi event type has up to 255 letters, digits, dots, underscores and hyphens; "
               "it starts with a letter, and a letter or digit follows each dot.";
    if (name.empty() || name.size() > 255 || name == "." || name == "..")
        return "A topic has 1 to 255 bytes, and is neither \".\" nor \"..\".";
    return nullptr;
}

} // namespace outbox
