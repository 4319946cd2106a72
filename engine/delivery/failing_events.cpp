#include "engine/delivery/failing_events.hpp"

namespace outbox {
namespace {

// A failure that passes sooner is not worth a restart.
constexpr std::chrono::seconds patience{2};
// Each look reads the whole window.
constexpr std::chrono::milliseconds look_interval{250};
constexpr std::size_t widest_scale = 4;

} // namespace

void FailingEvents::note_failure(const Window::Entry& entry, Failure failure, bool is_topic_wide) {
    const std::string topic(message_of(entry).topic);
    if (is_topic_wide && !failure.cause.empty())
        failing_topics_.try_emplace(topic, failure.since);
    else
        failing_topics_.erase(topic);

    if (failure.cause.empty()) {
        failures_.erase(entry.number);
    } else {
        Failure& known = failures_.try_emplace(entry.number, failure).first->second;
        known.cause = std::move(failure.cause);
    }
}

void FailingEvents::note_answer(const Window::Entry& entry) {
    if (failures_.empty() && failing_topics_.empty() && closed_.empty())
        return;
    failures_.erase(entry.number);
    const Message message = message_of(entry);
    const std::string topic(message.topic);
    failing_topics_.erase(topic);
    reopen({topic, std::nullopt});
    if (message.key)
        reopen({topic, std::string(*message.key)});
}

// Once events were left in the WAL, a later one of the scope would overtake them, so only a restart reopens
// it.
void FailingEvents::reopen(const Scope& scope) {
    if (has_gap_)
        is_restart_due_ |= closed_.contains(scope);
    else
        closed_.erase(scope);
}

const FailingEvents::Failure* FailingEvents::oldest() const {
    for (const auto& [number, failure] : failures_)
        if (failure.event_id)
            return &failure;
    return nullptr;
}

void FailingEvents::make_room(Window& window, Instant now) {
    if (failures_.empty() && closed_.empty())
        return window.set_scale(1);
    if (window.is_full())
        window.compact();
    if (!window.is_full() || window.scale() == widest_scale || now < next_look_)
        return;
    next_look_ = now + look_interval;

    Scopes stuck = closed_;
    for (const auto& [topic, since] : failing_topics_)
        if (now - since >= patience)
            stuck.emplace(topic, std::nullopt);
    for (const auto& [number, failure] : failures_) {
        const Window::Entry* entry = window.unanswered(number);
        if (entry == nullptr || now - failure.since < patience)
            continue;
        if (const Message message = message_of(*entry); message.key)
            stuck.emplace(message.topic, *message.key);
    }

    std::size_t moving_entries = 0;
    std::size_t moving_bytes = 0;
    window.for_each_message([&](const Window::Entry& entry) {
        if (!failures_.contains(entry.number) && !covers(stuck, message_of(entry))) {
            ++moving_entries;
            moving_bytes += entry.frame.size() + entry.event.size();
        }
    });
    // Close only if stuck keys take most of the window. Otherwise it is full because the sink is slow or
    // down, and a larger one would only take more memory.
    if (moving_entries < Window::most_entries / 4 && moving_bytes < Window::most_bytes / 4) {
        closed_ = std::move(stuck);
        window.set_scale(window.scale() + 1);
    }
}

bool FailingEvents::is_closed(const Message& message) const {
    return !closed_.empty() && covers(closed_, message);
}

bool FailingEvents::covers(const Scopes& scopes, const Message& message) {
    Scope scope{message.topic, std::nullopt};
    if (scopes.contains(scope))
        return true;
    scope.second = message.key;
    return scopes.contains(scope);
}

} // namespace outbox
