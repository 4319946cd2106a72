#include "bgworker/catchup/scan_plans.hpp"

#include <algorithm>

#include "bgworker/catchup/stored_boundaries.hpp"
#include "bgworker/worker.hpp"
#include "common/text.hpp"

extern "C" {
#include "utils/rel.h"
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

// A rewrite or an update hides when a row was inserted, so then it counts as early.
bool may_be_before(const pg::Boundary& boundary, Oid file_then, const Candidate& candidate) {
    HeapTupleHeader row = candidate.tuple->t_data;
    return candidate.relation->rd_rel->relfilenode != file_then || (row->t_infomask & HEAP_UPDATED) != 0 ||
           boundary.written_before(row, candidate.next_xid);
}

KeyCheck key_check_of(const Candidate& candidate) {
    return candidate.table.layout ? candidate.table.layout->key_check : KeyCheck::at_once;
}

// A row that takes the place of one with the same values may give no event: see decoder/rows/key_visits.hpp.
bool may_arrive_unseen(const Candidate& candidate) {
    return key_check_of(candidate) == KeyCheck::deferrable;
}

// A row of a CDC table that has changed since the boundary is left to the WAL, or its snapshot would be
// followed by older versions. It is only sent if the WAL may not have all of it.
bool needs_snapshot(const pg::Boundary& boundary, Oid file_then, const Candidate& candidate) {
    if (may_arrive_unseen(candidate))
        return true;
    // Today's replica identity says nothing of the one that an update was logged under.
    const bool is_wholly_logged = key_check_of(candidate) == KeyCheck::at_once &&
                                  candidate.table.publishes(Op::update) &&
                                  !HeapTupleHasExternal(candidate.tuple);
    if (!is_wholly_logged || candidate.relation->rd_rel->relfilenode != file_then)
        return may_be_before(boundary, file_then, candidate);
    return boundary.written_before(candidate.tuple->t_data, candidate.next_xid);
}

struct Undelivered {
    Undelivered(const pg::Row& row, StoredBoundaries& boundaries)
        : horizon(row["horizon"].number()), file(static_cast<Oid>(row["file"].number())) {
        if (!row["started_at"].is_null())
            started_at = boundaries.read(row["started_at"]);
        for (const char* column : {"joined_at", "slot_created_at"})
            if (!row[column].is_null())
                decoded_from.push_back(boundaries.read(row[column]));
    }

    bool operator()(const Candidate& candidate) const {
        const pg::FullXid xmin = pg::raw_xmin(candidate.tuple->t_data, candidate.next_xid);
        if (xmin < horizon || (started_at && started_at->committed_before(xmin)))
            return false;
        return std::any_of(decoded_from.begin(), decoded_from.end(), [&](const pg::Boundary& boundary) {
            return (candidate.table.cdc ? needs_snapshot : may_be_before)(boundary, file, candidate);
        });
    }

    pg::FullXid horizon;
    Oid file;
    std::optional<pg::Boundary> started_at;
    std::vector<pg::Boundary> decoded_from;
};

struct Since {
    Since(const pg::Row& row, StoredBoundaries& boundaries)
        : requested_at(boundaries.read(row["requested_at"])), file(static_cast<Oid>(row["file"].number())) {
        since = pg::call([&] {
            return DatumGetTimestampTz(DirectFunctionCall3(
                timestamptz_in, CStringGetDatum(row["since"].text().c_str()), 0, Int32GetDatum(-1)));
        });
    }

    bool operator()(const Candidate& candidate) const {
        // Later rows have yet to be sent for the first time, and would never let a busy replay end.
        if (!may_be_before(requested_at, file, candidate) && !may_arrive_unseen(candidate))
            return false;
        bool is_null = true;
        const std::optional<OutboxColumn>& column = candidate.table.time;
        const Datum time = column ? heap_getattr(candidate.tuple, column->index + 1,
                                                 RelationGetDescr(candidate.relation), &is_null)
                                  : 0;
        return is_null ? TIMESTAMP_IS_NOBEGIN(since) : DatumGetTimestampTz(time) >= since;
    }

    pg::Boundary requested_at;
    Oid file;
    TimestampTz since = 0;
};

using Groups = std::vector<std::vector<ScanLeaf>>;

// The rows come sorted by `merge_group`.
template <typename Rule>
Groups group_leaves(const std::vector<pg::Row>& rows) {
    Groups groups;
    StoredBoundaries boundaries;
    const pg::Row* previous = nullptr;
    for (const pg::Row& row : rows) {
        if (previous == nullptr || (*previous)["merge_group"].text() != row["merge_group"].text())
            groups.emplace_back();
        previous = &row;
        ScanLeaf& leaf = groups.back().emplace_back();
        leaf.token = row["token"].number();
        leaf.leaf = static_cast<Oid>(row["leaf"].number());
        leaf.cursor = ScanCursor::parse(parse_hex(row["cursor"].text()).value());
        leaf.selects = Rule(row, boundaries);
        leaf.has_snapshot = row["has_snapshot"].flag();
        if (!row["former_types"].is_null())
            leaf.former_types.emplace(row["former_types"].text());
        // replay() sends the rows that are there; the others send what the stream owes.
        leaf.sends_deleted_rows = std::is_same_v<Rule, Undelivered> || leaf.former_types;
        if (!row["only_types"].is_null())
            leaf.only_types.emplace(row["only_types"].text());
    }
    return groups;
}

template <typename Rule>
Groups load_groups(const std::vector<pg::Row>& rows) {
    Groups groups;
    worker::transaction([&] { groups = group_leaves<Rule>(rows); });
    return groups;
}

} // namespace

TableScan::Plan plan_catch_up(const StreamConfig& config, XLogRecPtr read_to) {
    return {load_groups<Undelivered>(config.take_work(
                "SELECT *, outbox._has_snapshot(leaf) AS has_snapshot FROM outbox._begin_catch_up($1)",
                {config.slot_name})),
            "UPDATE outbox._horizons SET cursor = decode($2, 'hex') WHERE admission = $1::bigint",
            "SELECT outbox._finish_catch_up($1::bigint[])",
            "SELECT outbox._void_catch_up_if_rewritten($1::bigint[]) AS is_void",
            false,
            read_to};
}

TableScan::Plan plan_replay(const StreamConfig& config, XLogRecPtr read_to) {
    return {load_groups<Since>(config.take_work("SELECT *, outbox._has_snapshot(leaf) AS has_snapshot "
                                                "FROM outbox._next_replay($1, '0/0'::pg_lsn + $2::numeric)",
                                                {config.slot_name, read_to})),
            "UPDATE outbox._replays SET cursor = decode($2, 'hex') WHERE token = $1::bigint",
            "DELETE FROM outbox._replays WHERE token = ANY ($1::bigint[])",
            nullptr,
            true,
            read_to};
}

} // namespace outbox
