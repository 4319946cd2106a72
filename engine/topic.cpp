#include "engine/topic.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "common/spelling.hpp"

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

// The last segment of the URL in `option`, with the topic filled in. Nothing unless it holds {topic}.
std::optional<std::string> url_segment_for(std::string_view topic, std::string_view option,
                                           std::string_view sink_options) {
    constexpr std::string_view placeholder = "{topic}";
    json::Members members(sink_options);
    while (const std::optional<json::Member> member = members.next()) {
        if (json::unescaped(member->name) != option || !member->value.starts_with('"'))
            continue;
        const std::string url = json::unescaped(member->value);
        std::string segment = url.substr(url.rfind('/') + 1);
        std::size_t at = segment.find(placeholder);
        if (at == std::string::npos)
            break;
        for (; at != std::string::npos; at = segment.find(placeholder, at + topic.size()))
            segment.replace(at, placeholder.size(), topic);
        return segment;
    }
    return std::nullopt;
}

} // namespace

TopicTemplate::TopicTemplate(std::string_view text, std::string_view sink_kind)
    : rule_(find_sink_traits(sink_kind).topic_rule), has_op_(text.find("{op}") != std::string_view::npos),
      has_type_(text.find("{event_type}") != std::string_view::npos) {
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
    if (!rule_.accepts(topic_.view()))
        throw Error(sqlstate::invalid_parameter_value, "invalid topic " + in_quotes(text), rule_.text);
}

std::string_view TopicTemplate::topic_of(const Event& event) {
    expand(event);
    if (topic_.view() != last_valid_ || last_valid_.empty()) {
        if (!rule_.accepts(topic_.view()))
            throw BadEvent(std::string("the event's topic is not a valid name. ") + rule_.text);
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

const char* broken_topic_rule(std::string_view topic, const SinkTraits& sink, std::string_view sink_options) {
    if (!sink.topic_rule.accepts(topic))
        return sink.topic_rule.text;
    const std::optional<std::string> segment = url_segment_for(topic, sink.url_option, sink_options);
    return segment && !sink.url_segment_rule.accepts(*segment) ? sink.url_segment_rule.text : nullptr;
}

} // namespace outbox
