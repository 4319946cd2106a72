#include "bgworker/scheduler/retention.hpp"

#include <algorithm>

#include "bgworker/time_limit.hpp"
#include "pg/query.hpp"
#include "pg/report.hpp"
#include "pg/settings.hpp"

namespace outbox {
namespace {

using worker::Clock;
using worker::Milliseconds;

constexpr Milliseconds step_length{100};
constexpr Milliseconds batch_timeout{5000};
// Searching where nothing can be deleted takes at most this share of the time.
constexpr int rest_per_search = 20;

// For outbox.diagnose(). Returns what to call the table. A full disk fails this too, and retention must go
// on.
std::string note_failure(Oid leaf) {
    std::string table = "the table with OID " + std::to_string(leaf);
    try {
        worker::try_transaction([&] {
            table = pg::query("SELECT outbox._note_retention_failure($1::oid)", {leaf}).at(0).first().text();
        });
    } catch (...) {
        worker::recover();
    }
    return table;
}

} // namespace

void Retention::reload() {
    std::set<Oid> leaves;
    purges_uncovered_ = false;
    for (const pg::Row& row : pg::query("SELECT * FROM outbox._purgeable")) {
        leaves.insert(static_cast<Oid>(row["leaf"].number()));
        purges_uncovered_ |= row["purge_uncovered"].flag();
    }
    std::erase_if(passes_, [&](const auto& pass) { return !leaves.contains(pass.first); });
    schedule_.set_tables(leaves, Clock::now(), Milliseconds(pg::settings::retention_interval_ms));
}

Milliseconds Retention::step() {
    const auto end = Clock::now() + step_length;
    while (const auto turn = schedule_.next()) {
        const auto now = Clock::now();
        if (turn->due > now || now >= end)
            return std::chrono::ceil<Milliseconds>(std::max(turn->due, now) - now);
        purge_batch(turn->table, passes_[turn->table]);
    }
    return Milliseconds::max();
}

void Retention::purge_batch(Oid leaf, Pass& pass) {
    const auto start = Clock::now();
    std::optional<pg::Row> result;
    try {
        const worker::TimeLimit limit(batch_timeout);
        if (!worker::try_transaction([&] {
                result = pg::query("SELECT * FROM outbox._purge($1::oid, $2)", {leaf, pass.cursor}).at(0);
            }))
            result.reset();
    } catch (...) {
        const std::string failure = worker::recover();
        const std::string table = note_failure(leaf);
        if (std::exchange(pass.last_failure, failure) != failure)
            pg::report(WARNING, "pg_outbox retention of " + table + " failed: " + failure);
        pass.cost = Clock::now() - start;
        end_pass(leaf, pass);
        return;
    }

    // A lock was in the way. The next pass goes on from the cursor.
    if (!result) {
        pass.cost = {};
        end_pass(leaf, pass);
        return;
    }
    pass.last_failure.clear();
    pass.cursor = (*result)["next_cursor"].optional();
    if ((*result)["deleted"].number() > 0)
        pass.has_deleted = true;
    else
        pass.cost += Clock::now() - start;
    if (pass.cursor)
        schedule_.continue_pass(leaf, Clock::now());
    else
        end_pass(leaf, pass);
}

void Retention::end_pass(Oid leaf, Pass& pass) {
    schedule_.end_pass(leaf, std::exchange(pass.has_deleted, false), Clock::now(),
                       Milliseconds(pg::settings::retention_interval_ms),
                       std::exchange(pass.cost, {}) * rest_per_search);
}

} // namespace outbox
