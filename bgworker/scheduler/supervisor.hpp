#pragma once

#include <map>

#include "bgworker/worker.hpp"
#include "engine/restart_delay.hpp"
#include "pg/shared_state.hpp"

namespace outbox {

// A stream as the scheduler sees it.
struct Assignment {
    std::string stream;
    std::string slot_name;
    Oid owner = InvalidOid;
    std::uint64_t revision = 0;
    bool runnable = false;
    bool needs_repair = false;      // of its slot, which comes before a relay
    bool is_giving_up_slot = false; // so no relay may hold it
    pg::shared::Counters counters;  // as last stored
};

// Keeps one relay running, with current settings, for each runnable stream of this database.
class Supervisor {
public:
    void supervise(const std::vector<Assignment>& assignments);
    // Whether a relay of a dropped stream has yet to exit.
    bool has_stragglers() const { return has_stragglers_; }
    worker::Milliseconds next_start() const { return next_start_; }

private:
    struct Relay {
        worker::Child process;
        RestartDelay backoff{worker::Milliseconds(100), worker::Milliseconds(10'000)};
        std::uint64_t revision = 0;
        bool repairs = false;
    };

    void retire_others(const std::vector<Assignment>& assignments);
    void supervise(const Assignment& assignment, Relay& relay);

    std::map<std::string, Relay> relays_; // by slot name
    const char* logged_obstacle_ = nullptr;
    bool has_stragglers_ = false;
    worker::Milliseconds next_start_ = worker::Milliseconds::max();
};

} // namespace outbox
