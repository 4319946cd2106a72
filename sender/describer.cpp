#include "sender/describer.hpp"

#include <algorithm>
#include <utility>

namespace outbox {

Describer::Describer(Sink& sink, Answers& answers, std::function<Instant()> now)
    : sink_(sink), answers_(answers), now_(std::move(now)) {}

void Describer::request(std::string_view name) {
    Topic& topic = topics_[std::string(name)];
    if (std::exchange(topic.owed, true))
        return;
    ++owed_;
    schedule(topic, now_());
}

void Describer::assume(std::string_view name, std::string_view properties) {
    Topic& topic = topics_[std::string(name)];
    topic.written_for = topic.properties = properties;
    schedule(topic, now_());
}

void Describer::doubt(std::string_view name) {
    const auto found = topics_.find(name);
    if (found != topics_.end() && !found->second.has_failed)
        schedule(found->second, found->second.asked_at + least_interval);
}

void Describer::schedule(Topic& topic, Instant due) {
    topic.due = std::min(topic.due, due);
    wake_ = std::min(wake_, topic.due);
}

Instant Describer::dispatch() {
    const Instant now = now_();
    if (now < wake_)
        return wake_;
    wake_ = never;
    for (auto& [name, topic] : topics_) {
        if (topic.asking)
            continue;
        if (topic.due <= now)
            ask(name, topic);
        else
            wake_ = std::min(wake_, topic.due);
    }
    return wake_;
}

void Describer::ask(std::string_view name, Topic& topic) {
    topic.asking = true;
    topic.asked_at = now_();
    topic.due = never;
    // Only a question that follows the relay's request may answer it.
    const bool is_owed = topic.owed;
    try {
        sink_.describe(name, [this, name, &topic, is_owed](const TopicDescription& description) {
            receive(name, topic, description, is_owed);
        });
    } catch (const std::exception& failure) {
        receive(name, topic, {.failure = failure.what()}, is_owed);
    }
}

// A relay that waited for a topic to appear would hold up all others. So it is told at once that nothing
// is known. What it then writes fails in the sink, until a real description makes it start again.
void Describer::receive(std::string_view name, Topic& topic, const TopicDescription& description,
                        bool is_owed) {
    topic.asking = false;
    topic.has_failed = !description.failure.empty();
    if (is_owed || (!topic.has_failed && topic.properties != description.properties)) {
        topic.properties = topic.has_failed ? TopicDescription().properties : description.properties;
        answers_.description(name, topic.properties);
    }
    if (topic.written_for.empty())
        topic.written_for = topic.properties;
    if (is_owed) {
        topic.owed = false;
        --owed_;
    }

    if (topic.has_failed) {
        topic.backoff.fail(now_(), description.retry_after);
        if (!topic.owed)
            topic.due = never;
        schedule(topic, topic.backoff.until());
    } else {
        topic.backoff.reset();
        schedule(topic, now_() + refresh_interval);
    }
}

std::string_view Describer::written_for(std::string_view name) const {
    const auto found = topics_.find(name);
    return found == topics_.end() ? std::string_view() : found->second.written_for;
}

} // namespace outbox
