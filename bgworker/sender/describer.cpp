#include "bgworker/sender/describer.hpp"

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
    if (!topic.asking)
        schedule(topic, now_());
}

void Describer::doubt(std::string_view name) {
    const auto found = topics_.find(name);
    if (found != topics_.end() && found->second.failure.empty())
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
    try {
        sink_.describe(name, [this, name, &topic](const TopicDescription& description) {
            receive(name, topic, description);
        });
    } catch (const std::exception& failure) {
        receive(name, topic, {.failure = failure.what()});
    }
}

void Describer::receive(std::string_view name, Topic& topic, const TopicDescription& description) {
    topic.asking = false;
    topic.failure = description.failure;
    if (!topic.failure.empty()) {
        topic.backoff.fail(now_(), description.retry_after);
        topic.due = never;
        schedule(topic, topic.backoff.until());
        return;
    }

    if (topic.owed || topic.properties != description.properties)
        answers_.description(name, description.properties);
    if (std::exchange(topic.owed, false))
        --owed_;
    topic.properties = description.properties;
    topic.backoff.reset();
    schedule(topic, now_() + refresh_interval);
}

std::string_view Describer::outage() const {
    if (owes_description())
        for (const auto& [name, topic] : topics_)
            if (topic.owed && !topic.failure.empty())
                return topic.failure;
    return {};
}

} // namespace outbox
