#pragma once

#include "extension/emit/outbox_table.hpp"

namespace outbox {

class WaitingEvents;

// Where the events of a captured change go: into their outboxes at once, or among those that wait for their
// turn. Plain data, used inside pg::call().
class EventTarget {
public:
    explicit EventTarget(WaitingEvents* waiting = nullptr) : waiting_(waiting) {}

    // Checks no privilege. `role` is that of add_event(), and by default the outbox's owner.
    void add(Oid outbox, const NewEvent& event, Oid role = InvalidOid) const;

private:
    WaitingEvents* waiting_;
};

} // namespace outbox
