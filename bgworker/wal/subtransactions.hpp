#pragma once

#include <unordered_map>
#include <vector>

#include "pg/server.hpp"

extern "C" {
#include "access/transam.h"
}

namespace outbox {

// Which top-level transaction a WAL record belongs to. Only a subtransaction's first record names it.
// The reorder buffer would remember that in some 400 bytes; this takes 4.
class Subtransactions {
public:
    // Every record that has an id must come through here. `named_top` is the one in the record, if any.
    TransactionId top_of(TransactionId xid, TransactionId named_top);
    void forget(TransactionId top);
    void forget_before(TransactionId oldest_running);

private:
    // By top level, those that may still write, in ascending order. A record ends all that began later.
    std::unordered_map<TransactionId, std::vector<TransactionId>> open_;
    TransactionId last_ = InvalidTransactionId;
    TransactionId last_top_ = InvalidTransactionId;
};

} // namespace outbox
