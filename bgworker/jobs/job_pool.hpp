#pragma once

#include <map>

#include "bgworker/worker.hpp"

namespace outbox {

// A publisher or a backfill, as the scheduler sees it.
struct QueuedJob {
    std::string id;
    std::string title;
    worker::Milliseconds wait; // until its next step is due
};

// Gives each job that is due a worker of its own, so that no user's query can hold up the scheduler.
class JobPool {
public:
    JobPool();

    // Inside a transaction. The job that has been due longest comes first.
    static std::vector<QueuedJob> read_queue();
    // Also ends the workers of jobs that are not in the queue. Says how long it can wait.
    worker::Milliseconds serve(const std::vector<QueuedJob>& queue);

private:
    bool is_starved_ = false;
};

} // namespace outbox
