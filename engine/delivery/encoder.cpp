#include "engine/delivery/encoder.hpp"

namespace outbox {

Encoder::Encoder(const StreamSettings& settings, EventFilter& filter)
    : sink_kind_(settings.sink_kind), event_types_(settings.event_types), filter_(filter),
      topic_(settings.topic, settings.sink_kind),
      format_(make_format(settings.format, settings.format_options, settings.sink_kind)),
      has_format_topics_(format_->names_topics() && settings.topic == "{event_type}"),
      takes_text_(format_->needs_rows()) {}

bool Encoder::carries(const StoredEvent& event) const {
    // An event without a type is a bad event of every stream on its table, rather than nobody's.
    return event.type.empty() || event_types_.match(event.type);
}

std::string_view Encoder::dead_letter_topic_of(const Event& event, const std::string& topic_template) {
    return dead_letter_topics_.try_emplace(topic_template, topic_template, sink_kind_)
        .first->second.topic_of(event);
}

Message& Encoder::encode(const Event& event, std::string_view topic) {
    builder_.message.topic = topic;
    builder_.message.id = event.id;
    builder_.message.key = event.key;
    format_->write(event, builder_);
    return builder_.message;
}

} // namespace outbox
