#pragma once

#include <map>

#include "bgworker/worker.hpp"
#include "engine/retention_schedule.hpp"

namespace outbox {

// Passes over each outbox that has a retention, a small transaction at a time. outbox._purge decides
// what may go, and the schedule when to look.
class Retention {
public:
    // Inside a transaction.
    void reload();
    // Whether some outbox is purged even without a stream.
    bool has_work() const { return purges_uncovered_; }
    // Purges for a moment, and says how long it can wait.
    worker::Milliseconds step();

private:
    struct Pass {
        std::optional<std::string> cursor;
        worker::Clock::duration cost{0}; // of its batches that deleted nothing
        bool has_deleted = false;
        std::string last_failure;
    };

    void purge_batch(Oid leaf, Pass& pass);
    void end_pass(Oid leaf, Pass& pass);

    std::map<Oid, Pass> passes_; // by leaf table
    RetentionSchedule schedule_;
    bool purges_uncovered_ = false;
};

} // namespace outbox
