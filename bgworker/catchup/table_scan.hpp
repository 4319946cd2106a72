#pragma once

#include <deque>

#include "bgworker/catchup/sorted_rows.hpp"
#include "bgworker/jobs/job.hpp"
#include "bgworker/relay/delivery.hpp"
#include "decoder/rows/change_reader.hpp"

namespace outbox {

// Sends rows straight from outbox tables, for a catch-up or a replay. It works in passes, each under a
// snapshot of its own, and ends one early rather than hold a snapshot or a lock for a stalled sink.
class TableScan final : public Job {
public:
    struct Plan {
        // The leaves of a group are merged; groups go one after another.
        std::vector<std::vector<ScanLeaf>> groups;
        const char* save_cursor;   // a statement that takes a token and a cursor in hexadecimal
        const char* finish_leaves; // a statement that takes an array of tokens
        // Optional: a query that takes the same array, and says whether it has voided the plan.
        const char* void_if_rewritten = nullptr;
        bool is_replay = false;
        XLogRecPtr read_to = InvalidXLogRecPtr; // how far the relay has sent the WAL's events
    };

    TableScan(Plan plan, const std::string& slot_name, Delivery& delivery);

    void run() override;
    void save_progress() override;

private:
    struct Sent {
        std::uint64_t number;
        ScanLeaf* leaf; // nullptr if the next event is of the same row, and moves the cursor for both
        RowPlace place;
        bool is_past_cursor;
    };
    // An event that found no room in time. It is sent once the snapshot is gone.
    struct Leftover {
        Sent sent;
        Buffer event;
        std::string defect;
    };

    enum class Pass { unfinished, finished, voided };

    Pass run_pass(std::span<ScanLeaf> group);
    bool send_rows(SortedRows& rows, worker::Clock::time_point end);
    bool send_row(SortedRows::Row& row);
    Position position_of(const SortedRows::Row& row) const;
    const StoredEvent& read(const SortedRows::Row& row);
    void send_leftover();
    void advance_cursors();

    Plan plan_;
    const std::string& slot_name_;
    Delivery& delivery_;
    RowReader reader_;
    ChangeReader changes_;
    Buffer version_;
    SnapshotMark next_mark_ = SnapshotMark::middle; // unless the row is its group's last
    SnapshotMark last_mark_ = SnapshotMark::last;
    pg::Memory memory_{"pg_outbox scan"};
    std::deque<Sent> sent_;
    std::optional<Leftover> leftover_;
    std::set<ScanLeaf*> unsaved_;
    pg::FullXid pass_xmin_ = 0;
    TimestampTz pass_time_ = 0;
    std::uint64_t ordinal_ = 0;
};

} // namespace outbox
