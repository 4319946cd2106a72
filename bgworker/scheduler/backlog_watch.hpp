#pragma once

#include "bgworker/scheduler/event_search.hpp"
#include "bgworker/scheduler/supervisor.hpp"

namespace outbox {

// Keeps the lag of paused and stopped streams true, which have no relay to measure it. It follows the WAL up
// to a stream's first waiting event, stores that event's time, and then has nothing more to do for it.
class BacklogWatch {
public:
    // Returns how soon it wants to be called again.
    worker::Milliseconds step(const std::vector<Assignment>& assignments);

private:
    class Stream {
    public:
        explicit Stream(std::string slot_name) : slot_name_(std::move(slot_name)) {}

        // False if there is more WAL to read right away.
        bool look(std::size_t watched_streams);

    private:
        std::optional<TimestampTz> prepare_search(TimestampTz last_known);

        std::string slot_name_;
        std::optional<EventSearch> search_;
        XLogRecPtr searched_to_ = InvalidXLogRecPtr;
        worker::Clock::time_point next_look_;
        worker::Clock::duration last_cost_{0}; // CPU time
        bool has_backlog_ = false;
    };

    std::map<std::string, Stream> streams_; // by slot name
};

} // namespace outbox
