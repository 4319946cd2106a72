#include "bgworker/wal/subtransactions.hpp"

#include <algorithm>

namespace outbox {
namespace {

bool precedes(TransactionId left, TransactionId right) {
    return NormalTransactionIdPrecedes(left, right);
}

} // namespace

TransactionId Subtransactions::top_of(TransactionId xid, TransactionId named_top) {
    if (xid == last_ && !TransactionIdIsValid(named_top))
        return last_top_;
    last_ = xid;
    if (TransactionIdIsValid(named_top)) {
        std::vector<TransactionId>& open = open_[named_top];
        while (!open.empty() && !precedes(open.back(), xid))
            open.pop_back();
        open.push_back(xid);
        return last_top_ = named_top;
    }
    if (open_.erase(xid) > 0)
        return last_top_ = xid;
    for (auto& [top, open] : open_) {
        if (precedes(open.back(), xid))
            continue;
        if (const auto found = std::ranges::lower_bound(open, xid, precedes); *found == xid) {
            open.erase(found + 1, open.end());
            return last_top_ = top;
        }
    }
    return last_top_ = xid;
}

void Subtransactions::forget(TransactionId top) {
    open_.erase(top);
    last_ = InvalidTransactionId;
}

void Subtransactions::forget_before(TransactionId oldest_running) {
    std::erase_if(open_, [&](const auto& entry) { return precedes(entry.first, oldest_running); });
    last_ = InvalidTransactionId;
}

} // namespace outbox
