#include "bgworker/catchup/table_scan.hpp"

#include <algorithm>

#include "bgworker/slot/slot.hpp"
#include "pg/compat.hpp"
#include "pg/time.hpp"

extern "C" {
#include "storage/standby.h"
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

using worker::Clock;
using worker::Milliseconds;

constexpr Milliseconds longest_stall{1000};
constexpr Milliseconds shortest_pass{10'000};
constexpr Milliseconds lock_check_interval{100};
// Every pass scans and sorts anew, so it lasts long enough to make that a small share of the work.
constexpr int pass_length_per_sort = 10;
// Far above the ordinals of any transaction that commits at the slot's position.
constexpr std::uint64_t first_ordinal = 0x80'0000'0000;

// An asynchronous commit is visible before it is on disk. Flushing takes the end of a record, which the
// insert position need not be.
void flush_visible_commits() {
    pg::call([] {
        if (GetXLogInsertRecPtr() > GetFlushRecPtr(nullptr))
            XLogFlush(LogStandbySnapshot());
    });
}

// What a snapshot shows may not have reached the standbys of synchronized_standby_slots yet.
bool standbys_catch_up(Delivery& delivery, Clock::time_point deadline) {
    const XLogRecPtr flushed = pg::call([] { return GetFlushRecPtr(nullptr); });
    const auto start = Clock::now();
    while (!pg::call([&] { return pg::standbys_have(flushed); })) {
        if (Clock::now() >= deadline)
            return false;
        if (Clock::now() - start > longest_stall)
            delivery.hold_up = held_up_by_standbys;
        delivery.wait(Milliseconds(10));
    }
    delivery.hold_up.clear();
    return true;
}

std::string tokens_of(std::span<const ScanLeaf> group) {
    std::vector<std::uint64_t> tokens;
    for (const ScanLeaf& leaf : group)
        tokens.push_back(leaf.token);
    return pg::array_text(tokens);
}

} // namespace

TableScan::TableScan(Plan plan, const std::string& slot_name, Delivery& delivery)
    : plan_(std::move(plan)), slot_name_(slot_name), delivery_(delivery) {}

void TableScan::run() {
    worker::transaction([&] {
        ordinal_ =
            pg::query("SELECT rows_scanned FROM outbox._stream_states WHERE slot_name = $1", {slot_name_})
                .at(0)["rows_scanned"]
                .number();
    });
    const auto has_snapshot = [](const std::vector<ScanLeaf>& group) {
        return std::ranges::any_of(group, &ScanLeaf::has_snapshot);
    };
    for (auto at = plan_.groups.begin(); at != plan_.groups.end(); ++at) {
        std::vector<ScanLeaf>& group = *at;
        if (std::ranges::any_of(group, [](const ScanLeaf& leaf) { return leaf.cursor.has_started; }))
            next_mark_ = SnapshotMark::middle;
        else
            next_mark_ = std::any_of(plan_.groups.begin(), at, has_snapshot) ? SnapshotMark::first_of_table
                                                                             : SnapshotMark::first;
        last_mark_ = std::any_of(at + 1, plan_.groups.end(), has_snapshot) ? SnapshotMark::last_of_table
                                                                           : SnapshotMark::last;
        for (Pass pass = Pass::unfinished; pass != Pass::finished;) {
            standbys_catch_up(delivery_, Clock::time_point::max());
            pass = run_pass(group);
            if (pass == Pass::voided)
                return;
            send_leftover();
            delivery_.await([&] {
                advance_cursors();
                return sent_.empty();
            });
            save_progress();
        }
        worker::transaction([&] { pg::query(plan_.finish_leaves, {tokens_of(group)}); });
    }
}

TableScan::Pass TableScan::run_pass(std::span<ScanLeaf> group) {
    Pass pass = Pass::unfinished;
    const bool got_locks = worker::try_transaction([&] {
        const auto start = Clock::now();
        SortedRows rows(group, slot_name_, delivery_.needs_rows());
        flush_visible_commits();
        const auto now = Clock::now();
        const auto end = now + std::max<Clock::duration>(shortest_pass, (now - start) * pass_length_per_sort);
        pass_xmin_ = rows.oldest_running();
        pass_time_ = GetCurrentTimestamp();
        if (plan_.void_if_rewritten != nullptr &&
            pg::query(plan_.void_if_rewritten, {tokens_of(group)}).at(0)["is_void"].flag())
            pass = Pass::voided;
        else if (standbys_catch_up(delivery_, now + longest_stall) && send_rows(rows, end))
            pass = Pass::finished;
        rows.close();
    });
    if (got_locks)
        return pass;
    delivery_.hold_up = "waiting for a lock on one of its outboxes";
    delivery_.wait(lock_check_interval);
    return Pass::unfinished;
}

bool TableScan::send_rows(SortedRows& rows, Clock::time_point end) {
    auto next_lock_check = Clock::now() + lock_check_interval;
    for (;;) {
        const pg::Scratch scratch(memory_);
        std::optional<SortedRows::Row> row = rows.next();
        if (!row)
            return true;
        if (!send_row(*row))
            return false;

        advance_cursors();
        const auto now = Clock::now();
        // Events that need no sending take no room in the window, but do here.
        if (now >= end || sent_.size() > 4 * Window::most_entries || delivery_.dead_letters().is_full())
            return false;
        if (now >= next_lock_check) {
            if (rows.is_in_the_way())
                return false;
            delivery_.exchange();
            worker::check_interrupts();
            next_lock_check = now + lock_check_interval;
        }
    }
}

// A row does not say where in the WAL it committed, so its event gets a position that ranks it truly against
// the other events of its key.
Position TableScan::position_of(const SortedRows::Row& row) const {
    const std::uint64_t ordinal = first_ordinal + ordinal_ + 1;
    // A snapshot is the row as it is now, so it follows every change that has been sent.
    if (row.table.cdc)
        return {std::max(plan_.read_to, slot::confirmed()), ordinal};
    // A catch-up sends what follows the delivered events, and precedes those that are left to the WAL.
    if (!plan_.is_replay)
        return {slot::confirmed(), ordinal};
    // A replay ranks below both. By `seq`, its events also keep their order against those of another replay.
    if (!row.table.generated || !row.table.order)
        return {0, ordinal};
    const Datum seq = pg::call([&] {
        bool is_null = false;
        return heap_getattr(row.tuple, row.table.order->index + 1, row.descriptor, &is_null);
    });
    const std::uint64_t rank = std::max<std::int64_t>(DatumGetInt64(seq), 0);
    return {rank / first_ordinal, first_ordinal + rank % first_ordinal};
}

const StoredEvent& TableScan::read(const SortedRows::Row& row) {
    const OutboxRow source{.table = row.table,
                           .descriptor = row.descriptor,
                           .tuple = row.tuple,
                           .change = row.change,
                           .commit_time = pg::to_unix_time(pass_time_),
                           .transaction_id = row.place.version.xmin,
                           .position = position_of(row),
                           .is_replayed = plan_.is_replay};
    if (!row.table.cdc)
        return reader_.read(source);
    version_.clear();
    for (const std::uint64_t part :
         {std::uint64_t{MyDatabaseId}, std::uint64_t{row.table.outbox}, std::uint64_t{row.file},
          row.place.version.xmin, row.place.version.location})
        fields::put(version_, part);
    const SnapshotMark mark = std::exchange(next_mark_, SnapshotMark::middle);
    return changes_.read_snapshot(source, version_.view(), row.is_last ? last_mark_ : mark);
}

bool TableScan::send_row(SortedRows::Row& row) {
    const StoredEvent& event = read(row);
    const std::optional<std::uint64_t> number =
        row.leaf.sends(event.type) ? delivery_.push(event, {.origin = Origin::table,
                                                            .deadline = Clock::now() + longest_stall,
                                                            .is_replay = plan_.is_replay})
                                   : 0;
    Sent sent{number.value_or(0), row.ends_row ? &row.leaf : nullptr, std::move(row.place),
              row.is_past_cursor};
    if (number) {
        sent_.push_back(std::move(sent));
        ++ordinal_;
    } else {
        leftover_.emplace(Leftover{std::move(sent), {}, std::string(event.defect)});
        write(leftover_->event, event);
    }
    return number.has_value();
}

void TableScan::send_leftover() {
    if (!leftover_)
        return;
    StoredEvent event;
    RowChange change;
    fields::Reader in(leftover_->event.view());
    outbox::read(in, event, change);
    event.defect = leftover_->defect;
    delivery_.store_dead_letters();
    leftover_->sent.number =
        delivery_.push(event, {.origin = Origin::table, .is_replay = plan_.is_replay}).value();
    sent_.push_back(std::move(leftover_->sent));
    ++ordinal_;
    leftover_.reset();
}

void TableScan::advance_cursors() {
    for (; !sent_.empty() && delivery_.is_answered(sent_.front().number); sent_.pop_front()) {
        Sent& sent = sent_.front();
        if (sent.leaf == nullptr)
            continue;
        ScanCursor& cursor = sent.leaf->cursor;
        unsaved_.insert(sent.leaf);
        if (!sent.is_past_cursor) {
            cursor.ahead.insert(sent.place.version);
            continue;
        }
        // Rows that had moved sort first, so this pass has sent all of them.
        cursor.moved_since = pass_xmin_;
        cursor.has_started = true;
        cursor.last = std::move(sent.place);
    }
}

void TableScan::save_progress() {
    advance_cursors();
    bool lacks_first_event = false;
    for (const Sent& sent : sent_) {
        const bool is_settled = delivery_.is_answered(sent.number) && !lacks_first_event;
        lacks_first_event = sent.leaf == nullptr && !is_settled;
        if (is_settled && sent.leaf != nullptr) {
            sent.leaf->cursor.ahead.insert(sent.place.version);
            unsaved_.insert(sent.leaf);
        }
    }
    if (unsaved_.empty())
        return;
    worker::transaction([&] {
        for (const ScanLeaf* leaf : unsaved_)
            pg::query(plan_.save_cursor, {leaf->token, pg::to_hex(leaf->cursor.bytes())});
        pg::query("UPDATE outbox._stream_states SET rows_scanned = $2::bigint WHERE slot_name = $1",
                  {slot_name_, ordinal_});
    });
    unsaved_.clear();
}

} // namespace outbox
