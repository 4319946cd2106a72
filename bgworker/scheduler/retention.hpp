#pragma once

#include <map>

#include "bgworker/worker.hpp"

namespace outbox {

// Passes over each outbox that has a retention, a small transaction at a time. outbox._purge decides
// what may go.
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
        worker::Clock::duration cost{0};
        worker::Clock::time_point due;
        std::string last_failure;
    };

    static void purge_batch(Oid leaf, Pass& pass);

    std::map<Oid, Pass> passes_; // by leaf table
    bool purges_uncovered_ = false;
};

} // namespace outbox
