// Takes the steps of one publisher or backfill for as long as they are due. control/jobs/jobs.sql has the
// rules.
#include "bgworker/time_limit.hpp"
#include "bgworker/workers.hpp"
#include "pg/query.hpp"
#include "pg/report.hpp"
#include "pg/settings.hpp"

namespace outbox {
namespace {

using worker::Clock;
using worker::Milliseconds;

// Waiting any longer for the next step costs more than a new process does.
constexpr Milliseconds longest_wait{250};
// A worker makes way for another job after the first, and for a relay that lacks one after the second.
constexpr Milliseconds fair_turn{500};
constexpr Milliseconds longest_turn{10'000};

// Inside a handler.
int error_code() {
    try {
        throw;
    } catch (const pg::ServerError& error) {
        return error.data()->sqlerrcode;
    } catch (...) {
        return ERRCODE_INTERNAL_ERROR;
    }
}

class JobWorker {
public:
    explicit JobWorker(const char* id) : id_(id) {}

    void run() const {
        for (std::optional<Milliseconds> pause{0}; pause; pause = next_pause()) {
            worker::wait(*pause);
            step();
        }
    }

private:
    void step() const {
        const Milliseconds limit(pg::settings::job_timeout_ms);
        const auto deadline = Clock::now() + limit;
        try {
            if (try_step(limit))
                return;
        } catch (...) {
            const int code = error_code();
            const std::string failure = worker::recover();
            if (code == ERRCODE_QUERY_CANCELED && Clock::now() >= deadline)
                return record(code, "it ran for longer than outbox.job_timeout");
            if (code != ERRCODE_T_R_SERIALIZATION_FAILURE && code != ERRCODE_T_R_DEADLOCK_DETECTED)
                return record(code, failure);
        }
        worker::transaction([&] { pg::query("SELECT outbox._postpone_job($1::bigint)", {id_}); });
    }

    // False if it gave way to a lock.
    bool try_step(Milliseconds limit) const {
        bool is_claimed = false;
        worker::transaction([&] {
            is_claimed = pg::query("SELECT outbox._claim_job($1::bigint)", {id_}).at(0).first().flag();
        });
        if (!is_claimed)
            return true;
        const worker::TimeLimit time_limit(limit);
        return worker::try_transaction([&] {
            // Events sent ahead of a synchronous standby would be made again after a failover, with other
            // ids.
            pg::query("SELECT set_config('synchronous_commit', $1, true)",
                      {worker::configured_synchronous_commit()});
            pg::query("SELECT outbox._run_job($1::bigint)", {id_});
        });
    }

    void record(int code, const std::string& failure) const {
        const std::string state = unpack_sql_state(code);
        bool is_news = false;
        worker::transaction([&] {
            is_news = pg::query("SELECT outbox._fail_job($1::bigint, $2, $3)", {id_, state, failure})
                          .at(0)
                          .first()
                          .flag();
        });
        if (is_news)
            pg::report(WARNING,
                       std::string(MyBgworkerEntry->bgw_name) + " failed, and will try again: " + failure);
    }

    // Nothing if this worker's turn is over.
    std::optional<Milliseconds> next_pause() const {
        std::vector<pg::Row> rows;
        worker::transaction([&] {
            rows = pg::query(
                "SELECT wait_ms, EXISTS (SELECT FROM outbox._job_queue WHERE is_overdue) AS is_wanted "
                "FROM outbox._job_queue WHERE id = $1::bigint",
                {id_});
        });
        if (rows.empty() || Clock::now() - start_ > (rows[0]["is_wanted"].flag() ? fair_turn : longest_turn))
            return std::nullopt;
        const Milliseconds pause(rows[0]["wait_ms"].number());
        return pause <= longest_wait ? std::optional(pause) : std::nullopt;
    }

    std::string id_;
    Clock::time_point start_ = Clock::now();
};

} // namespace

void run_job(Oid database, const char* id) {
    worker::connect(database);
    try {
        JobWorker(id).run();
    } catch (...) {
        if (const std::string failure = worker::recover(); !failure.empty())
            pg::report(WARNING, std::string(MyBgworkerEntry->bgw_name) + ": " + failure);
    }
}

} // namespace outbox
