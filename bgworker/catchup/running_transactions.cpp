#include "bgworker/catchup/running_transactions.hpp"

#include <span>
#include <utility>

namespace outbox {

std::optional<pg::Boundary> RunningTransactions::note_list(const xl_running_xacts& record) {
    const pg::FullXid now = pg::next_xid();
    List list{pg::widen(record.oldestRunningXid, now), pg::widen(record.nextXid, now), {}};
    for (const TransactionId xid : std::span(&record.xids[0], record.xcnt + record.subxcnt))
        list.running.push_back(pg::widen(xid, now));

    std::optional<List> complete;
    if (!record.subxid_overflow) {
        complete = std::move(list);
        incomplete_.reset();
    } else if (!incomplete_ || list.oldest >= incomplete_->next) {
        complete = std::exchange(incomplete_, std::move(list));
    }
    if (!complete)
        return std::nullopt;
    return pg::Boundary::while_running(complete->oldest, complete->next, std::move(complete->running));
}

void RunningTransactions::note_commit(TransactionId transaction, const xl_xact_parsed_commit& commit) {
    if (!incomplete_ || commit.nsubxacts == 0)
        return;
    const pg::FullXid now = pg::next_xid();
    if (pg::widen(transaction, now) >= incomplete_->next)
        return;
    for (const TransactionId xid : std::span(commit.subxacts, commit.nsubxacts))
        if (const pg::FullXid child = pg::widen(xid, now); child < incomplete_->next)
            incomplete_->running.push_back(child);
}

} // namespace outbox
