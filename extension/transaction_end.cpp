#include "extension/transaction_end.hpp"

#include "extension/aggregate/pending_changes.hpp"
#include "extension/capture/waiting_events.hpp"
#include "pg/guard.hpp"
#include "pg/internals/before_commit.hpp"

extern "C" {
#include "access/xact.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

bool owes_events() {
    return has_waiting_events() || has_pending_changes();
}

// A trigger on the outbox of one kind may write to a table of the other.
void add_owed_events() {
    while (owes_events()) {
        if (has_waiting_events()) {
            PushActiveSnapshot(GetTransactionSnapshot());
            add_waiting_events(Wait::for_commit);
            PopActiveSnapshot();
        }
        emit_pending_changes();
    }
}

void before_commit(XactEvent event, void* /*argument*/) {
    if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE)
        return;
    if (owes_events())
        pg::entry([&] { pg::run_before_commit(event == XACT_EVENT_PRE_PREPARE, add_owed_events); });
    ChangeLog::close_all();
}

} // namespace

// Not from _PG_init: the latest callback runs first, and this one should precede those of foreign wrappers.
void watch_transaction_end() {
    static bool registered = false;
    if (!registered)
        RegisterXactCallback(before_commit, nullptr);
    registered = true;
}

} // namespace outbox
