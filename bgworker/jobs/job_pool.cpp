#include "bgworker/jobs/job_pool.hpp"

#include <algorithm>

#include "pg/query.hpp"
#include "pg/report.hpp"
#include "pg/settings.hpp"

extern "C" {
#include "storage/ipc.h"
}

namespace outbox {
namespace {

using worker::Clock;
using worker::Milliseconds;

// Keeps a worker that ends without changing anything from becoming a tight loop.
constexpr Milliseconds shortest_turn{250};

struct Turn {
    worker::Child process;
    Clock::time_point earliest_next;
};

// By job. Static, because a termination runs the exit callbacks without unwinding.
std::map<std::string, Turn> turns;

// Whoever ends a scheduler, as DROP DATABASE does, wants its database left alone.
void end_workers(int /*code*/, Datum /*argument*/) {
    pg::entry([] {
        for (const auto& [id, turn] : turns)
            turn.process.terminate();
    });
}

// Returns how many workers run.
int retire_others(const std::vector<QueuedJob>& queue) {
    int running = 0;
    for (auto turn = turns.begin(); turn != turns.end();) {
        const bool is_running = turn->second.process.is_running();
        const bool is_queued = std::any_of(queue.begin(), queue.end(),
                                           [&](const QueuedJob& job) { return job.id == turn->first; });
        if (is_running && !is_queued)
            turn->second.process.terminate();
        running += is_running ? 1 : 0;
        turn = is_running || is_queued ? std::next(turn) : turns.erase(turn);
    }
    return running;
}

bool start(const QueuedJob& job, Turn& turn) {
    turn.earliest_next = Clock::now() + shortest_turn;
    BackgroundWorker description =
        worker::describe("outbox_job_main", "pg_outbox job", "pg_outbox " + job.title);
    strlcpy(description.bgw_extra, job.id.c_str(), sizeof description.bgw_extra);
    return turn.process.start(description, MyDatabaseId);
}

} // namespace

JobPool::JobPool() {
    pg::call([] { before_shmem_exit(end_workers, 0); });
}

std::vector<QueuedJob> JobPool::read_queue() {
    std::vector<QueuedJob> queue;
    for (const pg::Row& row : pg::query("SELECT id, title, wait_ms FROM outbox._job_queue ORDER BY due_at"))
        queue.push_back({row["id"].text(), row["title"].text(), Milliseconds(row["wait_ms"].number())});
    return queue;
}

Milliseconds JobPool::serve(const std::vector<QueuedJob>& queue) {
    int running = retire_others(queue);
    Milliseconds pause = Milliseconds::max();
    for (const QueuedJob& job : queue) {
        if (running >= pg::settings::max_job_workers)
            break;
        Turn& turn = turns[job.id];
        if (turn.process.is_running())
            continue;
        const Milliseconds wait =
            std::max(job.wait, std::chrono::ceil<Milliseconds>(turn.earliest_next - Clock::now()));
        if (wait > Milliseconds(0)) {
            pause = std::min(pause, wait);
            continue;
        }
        const bool was_starved = std::exchange(is_starved_, !start(job, turn));
        if (is_starved_ && !was_starved)
            pg::report(WARNING,
                       "pg_outbox " + job.title +
                           " cannot start: no background worker is free: raise max_worker_processes");
        if (is_starved_)
            break;
        ++running;
    }
    return pause;
}

} // namespace outbox
