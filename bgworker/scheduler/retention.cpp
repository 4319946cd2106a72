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
    std::map<Oid, Pass> passes;
    purges_uncovered_ = false;
    for (const pg::Row& row : pg::query("SELECT * FROM outbox._purgeable")) {
        const auto leaf = static_cast<Oid>(row["leaf"].number());
        passes[leaf] = passes_[leaf];
        purges_uncovered_ |= row["purge_uncovered"].flag();
    }
    passes_ = std::move(passes);
}

Milliseconds Retention::step() {
    const auto end = Clock::now() + step_length;
    while (!passes_.empty()) {
        auto& [leaf, pass] =
            *std::min_element(passes_.begin(), passes_.end(), [](const auto& left, const auto& right) {
                return left.second.due < right.second.due;
            });
        const auto now = Clock::now();
        if (pass.due > now || now >= end)
            return std::chrono::ceil<Milliseconds>(std::max(pass.due, now) - now);
        purge_batch(leaf, pass);
    }
    return Milliseconds::max();
}

void Retention::purge_batch(Oid leaf, Pass& pass) {
    const Milliseconds interval(pg::settings::retention_interval_ms);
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
        pass.due =
            Clock::now() + std::max<Clock::duration>(interval, (Clock::now() - start) * rest_per_search);
        return;
    }

    const auto now = Clock::now();
    if (!result) {
        pass.due = now + interval;
        return;
    }
    pass.last_failure.clear();
    pass.cursor = (*result)["next_cursor"].optional();
    if ((*result)["deleted"].number() == 0)
        pass.cost += now - start;
    pass.due = pass.cursor ? now
                           : now + std::max<Clock::duration>(interval,
                                                             std::exchange(pass.cost, {}) * rest_per_search);
}

} // namespace outbox
