#include "bgworker/relay/encoder.hpp"

#include "bgworker/worker.hpp"
#include "pg/values/encoding.hpp"

extern "C" {
#include "access/xact.h"
}

namespace outbox {

Encoder::Encoder(const StreamConfig& config)
    : sink_kind_(config.sink_kind), event_types_(config.event_types), topic_(config.topic, config.sink_kind),
      format_(make_format(config.format, config.format_options, config.sink_kind)),
      has_format_topics_(format_->names_topics() && config.topic == "{event_type}") {
    checker_.takes_text = format_->needs_rows();
}

bool Encoder::carries(const StoredEvent& event) const {
    // An event without a type is a bad event of every stream on its table, rather than nobody's.
    return event.type.empty() || event_types_.match(event.type);
}

bool Encoder::passes_filter(const Event& event, const TablePolicy& policy) {
    if (!policy.filter)
        return true;
    const auto keeps = [&] {
        return filters_.try_emplace(&policy, *policy.filter).first->second.keeps(event);
    };
    if (IsTransactionState())
        return keeps();

    // jsonpath may read the catalogs, and a redrive sends outside any transaction.
    bool is_kept = false;
    std::exception_ptr problem;
    worker::transaction([&] {
        try {
            is_kept = keeps();
        } catch (const BadEvent&) {
            problem = std::current_exception();
        }
    });
    if (problem)
        std::rethrow_exception(problem);
    return is_kept;
}

std::string_view Encoder::dead_letter_topic_of(const Event& event, std::string_view topic_template) {
    const std::string text = pg::utf8_copy(topic_template);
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
