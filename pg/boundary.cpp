#include "pg/boundary.hpp"

#include <algorithm>
#include <sstream>

#include "common/error.hpp"
#include "common/spelling.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/htup_details.h"
#include "access/transam.h"
#include "access/xact.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"
}

namespace outbox::pg {
namespace {

bool lists(const std::vector<FullXid>& sorted, FullXid xid) {
    return std::binary_search(sorted.begin(), sorted.end(), xid);
}

// The ids in [from, to) that pass a test of the server's.
std::vector<FullXid> xids_where(FullXid from, FullXid to, const std::function<bool(TransactionId)>& test) {
    std::vector<FullXid> found;
    call([&] {
        for (FullXid xid = from; xid < to; ++xid) {
            CHECK_FOR_INTERRUPTS();
            if (TransactionIdIsNormal(static_cast<TransactionId>(xid)) &&
                test(static_cast<TransactionId>(xid)))
                found.push_back(xid);
        }
    });
    return found;
}

void write_list(std::ostream& out, const std::vector<FullXid>& xids) {
    out << ' ' << xids.size();
    for (const FullXid xid : xids)
        out << ' ' << xid;
}

std::vector<FullXid> read_list(std::istream& in) {
    std::vector<FullXid> xids;
    std::size_t count = 0;
    in >> count;
    for (FullXid xid = 0; xids.size() < count && in >> xid;)
        xids.push_back(xid);
    return xids;
}

} // namespace

FullXid next_xid() {
    return U64FromFullTransactionId(call(ReadNextFullTransactionId));
}

FullXid widen(TransactionId xid, FullXid next) {
    const TransactionId age = static_cast<TransactionId>(next) - xid;
    return TransactionIdIsNormal(xid) && age <= next ? next - age : 0;
}

FullXid raw_xmin(HeapTupleHeader row, FullXid next) {
    return widen(HeapTupleHeaderGetRawXmin(row), next);
}

Boundary::SortedXids Boundary::share(std::vector<FullXid> xids) {
    return std::make_shared<const std::vector<FullXid>>(std::move(xids));
}

Boundary::Boundary(Snapshot snapshot) {
    const FullXid next = next_xid();
    xmin_ = widen(snapshot->xmin, next);
    xmax_ = std::max(xmin_, widen(snapshot->xmax, next));
    // The snapshot does not list its subtransactions, so each id in its range is put to the server, which
    // looks up the parent in pg_subtrans.
    if (snapshot->suboverflowed) {
        running_ = share(
            xids_where(xmin_, xmax_, [&](TransactionId xid) { return XidInMVCCSnapshot(xid, snapshot); }));
        return;
    }
    std::vector<FullXid> running;
    for (uint32 i = 0; i < snapshot->xcnt; ++i)
        running.push_back(widen(snapshot->xip[i], next));
    for (int32 i = 0; i < snapshot->subxcnt; ++i)
        running.push_back(widen(snapshot->subxip[i], next));
    std::sort(running.begin(), running.end());
    running_ = share(std::move(running));
}

Boundary Boundary::now() {
    Boundary boundary(call(GetLatestSnapshot));
    const FullTransactionId own = GetTopFullTransactionIdIfAny();
    if (FullTransactionIdIsValid(own)) {
        boundary.own_ =
            share(xids_where(U64FromFullTransactionId(own), next_xid(), TransactionIdIsCurrentTransactionId));
        boundary.own_command_ = GetCurrentCommandId(false);
    }
    return boundary;
}

Boundary Boundary::after(FullXid oldest_running, std::vector<FullXid> committed) {
    std::sort(committed.begin(), committed.end());
    Boundary boundary;
    boundary.xmin_ = oldest_running;
    boundary.xmax_ = committed.empty() ? oldest_running : committed.back() + 1;
    boundary.running_ = share(xids_where(boundary.xmin_, boundary.xmax_, [&](TransactionId xid) {
        return !lists(committed, widen(xid, boundary.xmax_));
    }));
    return boundary;
}

Boundary Boundary::while_running(FullXid oldest_running, FullXid next, std::vector<FullXid> running) {
    std::sort(running.begin(), running.end());
    Boundary boundary;
    boundary.xmin_ = oldest_running;
    boundary.xmax_ = next;
    boundary.running_ = share(std::move(running));
    return boundary;
}

std::string Boundary::text() const {
    std::ostringstream out;
    out << xmin_ << ' ' << xmax_;
    write_list(out, *running_);
    write_list(out, *own_);
    out << ' ' << own_command_;
    return out.str();
}

Boundary Boundary::parse(std::string_view text) {
    Boundary boundary;
    std::istringstream in{std::string(text)};
    in >> boundary.xmin_ >> boundary.xmax_;
    boundary.running_ = share(read_list(in));
    boundary.own_ = share(read_list(in));
    if (!(in >> boundary.own_command_))
        throw Error(sqlstate::internal_error, "invalid boundary " + in_quotes(text));
    return boundary;
}

bool Boundary::committed_before(FullXid xid) const {
    return xid < xmin_ || (xid < xmax_ && !lists(*running_, xid) && !lists(*own_, xid));
}

bool Boundary::written_before(HeapTupleHeader row, FullXid next) const {
    // Once ids have wrapped around, a frozen row may be from before that, whatever its id looks like.
    if (HeapTupleHeaderXminFrozen(row) && next > PG_UINT32_MAX)
        return true;
    const FullXid xmin = raw_xmin(row, next);
    if (!lists(*own_, xmin))
        return committed_before(xmin);
    // The boundary's own transaction wrote the row, so its command id decides. An attempt to delete the row
    // overwrites that id, and the row then counts as early.
    const bool command_is_known =
        !TransactionIdIsValid(HeapTupleHeaderGetRawXmax(row)) && (row->t_infomask & HEAP_COMBOCID) == 0;
    return !command_is_known || HeapTupleHeaderGetRawCommandId(row) <= own_command_;
}

bool Boundary::is_visible() const {
    const FullXid next = next_xid();
    const FullXid oldest_active = widen(call(GetOldestActiveTransactionId), next);
    return xids_where(std::max(xmin_, oldest_active), xmax_,
                      [&](TransactionId xid) {
                          return committed_before(widen(xid, next)) && TransactionIdIsInProgress(xid);
                      })
        .empty();
}

} // namespace outbox::pg
