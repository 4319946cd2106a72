#pragma once

#include <optional>
#include <vector>

#include "pg/boundary.hpp"

extern "C" {
#include "access/xact.h"
#include "storage/standbydefs.h"
}

namespace outbox {

// Makes boundaries of the WAL's lists of running transactions. What committed before such a boundary has its
// commit record before the list, so it is delivered once the slot has passed that.
//
// A list lacks all subtransactions if one transaction has too many. Their rows would seem to have committed,
// so that list gives its boundary only when its transactions have ended, and their commits have named them.
class RunningTransactions {
public:
    // The latest boundary that this record completes, if any.
    std::optional<pg::Boundary> note_list(const xl_running_xacts& record);
    void note_commit(TransactionId transaction, const xl_xact_parsed_commit& commit);

private:
    struct List {
        pg::FullXid oldest = 0;
        pg::FullXid next = 0;
        std::vector<pg::FullXid> running;
    };

    std::optional<List> incomplete_;
};

} // namespace outbox
