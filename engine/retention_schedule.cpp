#include "engine/retention_schedule.hpp"

#include <algorithm>
#include <utility>

namespace outbox {

void RetentionSchedule::set_tables(const std::set<Table>& tables, Clock::time_point now,
                                   Clock::duration interval) {
    std::erase_if(entries_, [&](const auto& entry) { return !tables.contains(entry.first); });
    std::erase_if(turns_, [&](const Turn& turn) { return !tables.contains(turn.table); });
    int added = 0;
    for (const Table table : tables)
        if (entries_.try_emplace(table).second)
            move(table, now + interval * (added++ / idle_passes_per_interval));
}

std::optional<RetentionSchedule::Turn> RetentionSchedule::next() const {
    return turns_.empty() ? std::nullopt : std::optional(*turns_.begin());
}

void RetentionSchedule::continue_pass(Table table, Clock::time_point now) {
    move(table, now);
}

void RetentionSchedule::end_pass(Table table, bool has_deleted, Clock::time_point now,
                                 Clock::duration interval, Clock::duration least_pause) {
    int& pause = entries_.at(table).pause;
    if (has_deleted)
        pause = 1;
    else
        pause = pause == 0 ? longest_pause() : std::min(pause * 2, longest_pause());
    move(table, now + std::max(interval * pause, least_pause));
}

int RetentionSchedule::longest_pause() const {
    return (static_cast<int>(entries_.size()) + idle_passes_per_interval - 1) / idle_passes_per_interval;
}

void RetentionSchedule::move(Table table, Clock::time_point due) {
    turns_.erase({std::exchange(entries_.at(table).due, due), table});
    turns_.insert({due, table});
}

} // namespace outbox
