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
// The latest id with these low bits that is not above `next`. An id from before a wraparound so seems
// newer than it is, which can only cause a duplicate.
FullXid widen(TransactionId xid, FullXid next);
// Of a row, also after freezing.
FullXid raw_xmin(HeapTupleHeader row, FullXid next);

// A moment in commit order. It is a snapshot kept as data: it holds back no vacuum and outlives its
// process. Unlike a pg_snapshot, it lists running subtransactions. Copies share the lists, which can be long.
class Boundary {
public:
    explicit Boundary(Snapshot snapshot);
    // With what the current transaction has written so far on its early side.
    static Boundary now();
    // When all below `oldest_running` had ended, and of the others just these had committed.
    static Boundary after(FullXid oldest_running, std::vector<FullXid> committed);
    // When `next` was the next id to be given out, and just these were running, subtransactions included.
    static Boundary while_running(FullXid oldest_running, FullXid next, std::vector<FullXid> running);
    static Boundary parse(std::string_view text);
    std::string text() const;
    FullXid oldest_running() const { return xmin_; }

    // For a transaction known to have committed.
    bool committed_before(FullXid xid) const;
    // For a visible row. When in doubt it says yes.
    bool written_before(HeapTupleHeader row, FullXid next) const;
    // A commit is in the WAL before it is visible, for as long as a synchronous standby takes.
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
