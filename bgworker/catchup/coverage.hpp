#pragma once

#include <unordered_map>
#include <unordered_set>

#include "bgworker/catchup/stored_boundaries.hpp"
#include "decoder/outbox_table.hpp"
#include "engine/event_types.hpp"
#include "engine/stored_event.hpp"
#include "pg/boundary.hpp"
#include "pg/query.hpp"

extern "C" {
#include "access/xlogdefs.h"
}

namespace outbox {

// The tables that a stream carries, and which of their horizons are behind: outbox._horizons as the
// relay knows it.
class Coverage {
public:
    explicit Coverage(std::string slot_name) : slot_name_(std::move(slot_name)) {}

    // Inside a transaction. Says whether some table awaits its catch-up.
    bool reload();

    // Rows that join a CDC table wait until the changes before them are delivered, which would otherwise
    // overwrite them.
    bool is_deferred_catch_up_due() const;
    // Inside a transaction, once that is due and before the next reload().
    void release_deferred_catch_up() const;
    // Whether the slot's position may be past rows that are yet to be sent.
    bool is_deferring() const { return is_deferring_; }

    bool carries(Oid outbox) const { return outboxes_.contains(outbox); }
    // Notes that a row changed, and says whether its event is this stream's to take from the WAL.
    // `next_xid` is from after the transaction ended.
    bool note_change(const OutboxTable& table, pg::FullXid transaction, pg::FullXid next_xid);

    // Whether a replay has sent this event of the WAL, because the stream has since gained its type.
    bool was_replayed(const StoredEvent& event) const;

    // Storing a horizon is a transaction too, so a quiet table must not ask for another.
    bool has_horizons_behind() const { return !behind_.empty(); }
    // Inside a transaction: all that committed before `boundary` is delivered, and so all below `horizon`.
    void store_horizon(pg::FullXid horizon, const std::string* boundary = nullptr);

private:
    struct Leaf {
        std::uint64_t admission = 0;
        bool has_left = false;
        Oid file = InvalidOid;
        std::optional<pg::Boundary> caught_up_to; // the WAL's events before it are not to be sent
        std::optional<pg::Boundary> widened_at;
        EventTypePatterns former_types;

        bool is_in_wal(pg::FullXid transaction) const {
            return !caught_up_to || !caught_up_to->committed_before(transaction);
        }
    };

    static Leaf read_leaf(const pg::Row& row, StoredBoundaries& boundaries);
    void defer(std::vector<std::uint64_t> admissions);

    std::string slot_name_;
    std::unordered_set<Oid> outboxes_;
    std::unordered_map<Oid, Leaf> leaves_;
    std::unordered_map<Oid, pg::FullXid> behind_; // the horizon that would cover all of a leaf's rows
    std::vector<std::uint64_t> deferred_;         // admissions, sorted
    XLogRecPtr deferred_until_ = InvalidXLogRecPtr;
    bool is_deferring_ = false;
};

} // namespace outbox
