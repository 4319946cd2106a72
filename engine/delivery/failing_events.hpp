#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "engine/delivery/interfaces.hpp"
#include "engine/window.hpp"

namespace outbox {

// The events that the sink keeps failing on, and how the stream gets past them.
//
// Say a webhook answers HTTP 500 to one event of key A. The sender keeps trying it, and holds A's later
// events behind it, while other keys go on. If A is busy, its events fill the window, which would stop all
// keys. So A is *closed*: the relay leaves its further events in the WAL, notes a gap in the window for them,
// and raises the window's limits for the other keys. A topic that fails as a whole is closed in the same way.
//
// When an event of A is answered at last, the relay restarts. It reads again from the slot, which never
// passed the failing event, and sends just what is not settled.
class FailingEvents {
public:
    struct Failure {
        std::optional<std::string> event_id; // none if skip_event() cannot take it
        std::string cause;
        Instant since;
    };

    // An empty cause takes the failure back.
    void note_failure(const Window::Entry& entry, Failure failure, bool is_topic_wide);
    // The sink has taken the entry, or finally rejected it.
    void note_answer(const Window::Entry& entry);
    // The oldest that has an event_id, or nullptr.
    const Failure* oldest() const;

    // Frees or widens a window that is full because of failing events.
    void make_room(Window& window, Instant now);
    // Whether the message must not be sent, lest it overtake an event that was left in the WAL.
    bool is_closed(const Message& message) const;
    void note_gap() { has_gap_ = true; }
    // Whether events that were left in the WAL could now be sent.
    bool is_restart_due() const { return is_restart_due_; }

private:
    // A topic and a key; without the key, the whole topic.
    using Scope = std::pair<std::string, std::optional<std::string>>;
    using Scopes = std::set<Scope>;

    static bool covers(const Scopes& scopes, const Message& message);
    void reopen(const Scope& scope);

    std::map<std::uint64_t, Failure> failures_;                  // by message number
    std::map<std::string, Instant, std::less<>> failing_topics_; // with the time since when
    Scopes closed_;
    bool has_gap_ = false;
    bool is_restart_due_ = false;
    Instant next_look_;
};

} // namespace outbox
