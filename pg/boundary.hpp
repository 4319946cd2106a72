#pragma once

#include "pg/server.hpp"

#include <cstdint>
#include <memory>

extern "C" {
#include "access/htup.h"
#include "utils/snapshot.h"
}

namespace outbox::pg {

// A transaction id with its epoch, as xid8 has it.
using FullXid = std::uint64_t;

FullXid next_xid();
// Gives a 32-bit id its epoch: returns the latest id with these low bits that is not above `next`. An id from
// before a wraparound thus seems newer than it is, which can repeat an event but not lose one.
FullXid widen(TransactionId xid, FullXid next);
// The id of the transaction that wrote the row, even if the row has been frozen since.
FullXid raw_xmin(HeapTupleHeader row, FullXid next);

// A moment in commit order, which divides transactions into those that committed before it and the rest.
//
// When a stream starts, the rows from before its slot must be read from the table, and the later ones come
// from the WAL. No single transaction id divides the two, because ids are not in commit order: 100 may commit
// after 101. A boundary therefore has what a snapshot has: xmin, xmax, and the ids between them that were
// running.
//
// Unlike a snapshot it is only data, so it holds back no vacuum and can be stored. Unlike a pg_snapshot it
// also lists running subtransactions, since a row's xmin may be one. Copies share the lists, which can be
// long.
class Boundary {
public:
    explicit Boundary(Snapshot snapshot);
    // The present moment. What the current transaction has written so far counts as before it, and what its
    // later commands write as after.
    static Boundary now();
    // The moment when all transactions below `oldest_running` had ended, and of the others exactly those in
    // `committed` had committed.
    static Boundary after(FullXid oldest_running, std::vector<FullXid> committed);
    // When `next` was the next id to be given out, and just these were running, subtransactions included.
    static Boundary while_running(FullXid oldest_running, FullXid next, std::vector<FullXid> running);
    static Boundary parse(std::string_view text);
    std::string text() const;
    FullXid oldest_running() const { return xmin_; }

    // Whether the transaction committed before the boundary. The caller must know that it has committed.
    bool committed_before(FullXid xid) const;
    // Whether a visible row was written before the boundary. When its header no longer tells, the answer is
    // yes: the row is then sent from the table, which at worst repeats an event.
    bool written_before(HeapTupleHeader row, FullXid next) const;
    // Whether a new snapshot sees every transaction that committed before the boundary. A commit is in the
    // WAL before it is visible, for as long as a synchronous standby takes to confirm it.
    bool is_visible() const;

private:
    using SortedXids = std::shared_ptr<const std::vector<FullXid>>;

    Boundary() = default;
    static SortedXids share(std::vector<FullXid> xids);

    FullXid xmin_ = 0;
    FullXid xmax_ = 0;
    SortedXids running_ = share({});
    SortedXids own_ = share({});
    CommandId own_command_ = FirstCommandId;
};

} // namespace outbox::pg
