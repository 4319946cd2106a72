#include "engine/retention_schedule.hpp"

#include <algorithm>

#include <gtest/gtest.h>

namespace outbox {
namespace {

using Table = RetentionSchedule::Table;
using namespace std::chrono_literals;

constexpr auto interval = 10s;

// Runs the schedule on a clock of its own. Each pass takes no time.
struct Rig {
    RetentionSchedule schedule;
    RetentionSchedule::Clock::time_point now;
    std::set<Table> busy; // whose passes delete rows
    std::map<Table, int> passes;

    explicit Rig(Table tables) { have(1, tables); }

    void have(Table first, Table last) {
        std::set<Table> tables;
        for (Table table = first; table <= last; ++table)
            tables.insert(table);
        schedule.set_tables(tables, now, interval);
    }

    // Returns the most passes in any one of the intervals.
    int run(int intervals) {
        passes.clear();
        int most = 0;
        for (int i = 0; i < intervals; ++i, now += interval) {
            int count = 0;
            for (auto turn = schedule.next(); turn && turn->due <= now; turn = schedule.next(), ++count) {
                ++passes[turn->table];
                schedule.end_pass(turn->table, busy.contains(turn->table), now, interval);
            }
            most = std::max(most, count);
        }
        return most;
    }
};

TEST(RetentionSchedule, AFewTablesAreSearchedInEveryInterval) {
    Rig rig(25);
    rig.run(10);
    EXPECT_EQ(rig.passes.size(), 25U);
    for (const auto& [table, passes] : rig.passes)
        EXPECT_EQ(passes, 10) << table;
}

TEST(RetentionSchedule, IdleTablesCostTheSameHoweverManyThereAre) {
    for (const Table tables : {200U, 2000U, 5000U}) {
        Rig rig(tables);
        EXPECT_EQ(rig.run(400), 25) << tables;
        EXPECT_EQ(rig.passes.size(), tables);
    }
}

TEST(RetentionSchedule, ABusyTableAmongIdleOnesIsSearchedInEveryInterval) {
    Rig rig(2000);
    rig.busy = {2000};
    rig.run(80);
    EXPECT_EQ(rig.run(100), 26);
    EXPECT_EQ(rig.passes[2000], 100);
}

TEST(RetentionSchedule, ATableThatFallsIdleIsSearchedLessAndLessOften) {
    Rig rig(2000);
    rig.busy = {1};
    rig.run(3);
    rig.busy.clear();
    rig.run(1 + 2 + 4 + 8 + 16 + 32 + 64);
    EXPECT_EQ(rig.passes[1], 7);
    rig.run(160);
    EXPECT_EQ(rig.passes[1], 2);
}

TEST(RetentionSchedule, ReloadingKeepsTurnsAndForgetsTablesThatLeft) {
    Rig rig(100);
    rig.run(4);
    rig.have(26, 101);
    rig.run(1);
    EXPECT_EQ(rig.passes, (std::map<Table, int>{{101, 1}}));
    rig.have(1, 0);
    EXPECT_FALSE(rig.schedule.next());
}

TEST(RetentionSchedule, ALongPassLetsOthersGoFirstAndACostlyOneRests) {
    Rig rig(2);
    rig.schedule.continue_pass(1, rig.now + 1ms);
    EXPECT_EQ(rig.schedule.next(), (RetentionSchedule::Turn{rig.now, 2}));
    rig.schedule.end_pass(2, true, rig.now, interval, 1h);
    rig.schedule.end_pass(1, true, rig.now, interval, 2h);
    EXPECT_EQ(rig.schedule.next(), (RetentionSchedule::Turn{rig.now + 1h, 2}));
}

} // namespace
} // namespace outbox
