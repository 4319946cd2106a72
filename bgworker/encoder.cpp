#include "bgworker/encoder.hpp"

#include "pg/encoding.hpp"

namespace outbox {

Encoder::Encoder(const StreamConfig& config)
    : sink_kind_(config.sink_kind), event_types_(config.event_types), topic_(config.topic, config.sink_kind),
      format_(make_format(config.format, config.format_options, config.sink_kind)) {}

bool Encoder::carries(const StoredEvent& event) const {
    // An event without a type is a bad event of every stream on its table, rather than nobody's.
    return event.type.empty() || event_types_.match(event.type);
}

bool Encoder::passes_filter(const Event& event, const TablePolicy& policy) {
    return !policy.filter || filters_.try_emplace(&policy, *policy.filter).first->second.keeps(event);
}

std::string_view Encoder::dead_letter_topic_of(const Event& event, std::string_view topic_template) {
    Buffer scratch;
    const std::string text(pg::to_utf8(topic_template, scratch));
    return dead_letter_topics_.try_emplace(text, text, sink_kind_).first->second.topic_of(event);
}

Message& Encoder::encode(const Event& event, std::string_view topic) {
    builder_.message.topic = topic;
    builder_.message.id = event.id;
    builder_.message.key = event.key;
    format_->write(event, builder_);
    return builder_.message;
}

} // namespace outbox
