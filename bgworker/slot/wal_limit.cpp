#include "bgworker/slot/wal_limit.hpp"

#include <algorithm>

#include "bgworker/slot/slot.hpp"
#include "common/spelling.hpp"
#include "pg/report.hpp"
#include "pg/settings.hpp"

extern "C" {
#include "access/xlog.h"
#include "replication/slot.h"
}

namespace outbox {
namespace {

// Invalid if there is no such slot, or it is still being made.
XLogRecPtr position_of(const std::string& slot_name) {
    return pg::call([&] {
        XLogRecPtr position = InvalidXLogRecPtr;
        LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
        if (ReplicationSlot* slot = SearchNamedReplicationSlot(slot_name.c_str(), false)) {
            SpinLockAcquire(&slot->mutex);
            position = slot->data.confirmed_flush;
            SpinLockRelease(&slot->mutex);
        }
        LWLockRelease(ReplicationSlotControlLock);
        return position;
    });
}

// It counts from the confirmed position. The slot keeps more, back to the start of the oldest open
// transaction, but a new slot would have to wait for that transaction too. Nor does a relay count that merely
// has much WAL to read.
bool is_over_limit(const Assignment& assignment) {
    if (pg::settings::max_retained_wal_mb < 0)
        return false;
    XLogRecPtr position = position_of(assignment.slot_name);
    if (position == InvalidXLogRecPtr)
        return false;
    bool is_held_up = true;
    {
        const pg::shared::Locked shared;
        if (const pg::shared::Stream* stream = shared->find_stream(assignment.slot_name)) {
            const pg::shared::Activity& activity = stream->activity;
            position = std::max(position, activity.settled_lsn);
            is_held_up = !assignment.runnable || activity.awaits_sink || !activity.failure.view().empty() ||
                         activity.state == pg::shared::RelayState::retrying ||
                         activity.state == pg::shared::RelayState::blocked;
        }
    }
    const std::uint64_t limit = static_cast<std::uint64_t>(pg::settings::max_retained_wal_mb) * 1024 * 1024;
    return is_held_up && pg::call(GetXLogInsertRecPtr) > position + limit;
}

} // namespace

void limit_retained_wal(const Assignment& assignment) {
    if (!assignment.is_giving_up_slot && !is_over_limit(assignment))
        return;
    bool must_drop = false;
    const bool is_committed = worker::try_transaction([&] {
        must_drop = pg::query("SELECT outbox._give_up_slot($1)", {assignment.slot_name}).at(0).first().flag();
    });
    if (is_committed && must_drop && slot::drop_if_inactive(assignment.slot_name))
        pg::report(
            WARNING,
            "pg_outbox stream " + in_quotes(assignment.stream) +
                " gave up its replication slot, which held back more than outbox.max_retained_wal",
            "No event is lost. The stream catches up from the rows in its outboxes once it can deliver.");
}

} // namespace outbox
