#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>

namespace outbox {

// When retention next searches each table for expired rows.
//
// A table from which the last pass deleted rows is searched again after one interval. Each pass that deletes
// nothing doubles the pause, up to a limit at which only `idle_passes_per_interval` idle tables are searched
// in an interval. So 2,000 empty partitions cost as much as 25, and each is searched every 80 intervals. With
// 25 tables or fewer, the pause is always one interval.
class RetentionSchedule {
public:
    using Clock = std::chrono::steady_clock;
    using Table = std::uint32_t; // an OID

    struct Turn {
        Clock::time_point due;
        Table table;

        auto operator<=>(const Turn&) const = default;
    };

    static constexpr int idle_passes_per_interval = 25;

    // Tables that stay keep their turns. New ones count as idle, and their first turns are spread likewise.
    void set_tables(const std::set<Table>& tables, Clock::time_point now, Clock::duration interval);

    // The earliest turn, which may be in the future.
    std::optional<Turn> next() const;

    // The pass has another batch. Tables that were due earlier go first.
    void continue_pass(Table table, Clock::time_point now);

    // The pause is at least `least_pause`.
    void end_pass(Table table, bool has_deleted, Clock::time_point now, Clock::duration interval,
                  Clock::duration least_pause = {});

private:
    struct Entry {
        Clock::time_point due;
        int pause = 0; // in intervals; 0 until the first pass has ended
    };

    int longest_pause() const;
    void move(Table table, Clock::time_point due);

    std::map<Table, Entry> entries_;
    std::set<Turn> turns_;
};

} // namespace outbox
