// Takes a relay's place for a moment, to see to the slot of a stream that may be paused or stopped.
#include "bgworker/slot/slot.hpp"
#include "bgworker/workers.hpp"
#include "common/spelling.hpp"
#include "pg/report.hpp"

namespace outbox {

void run_slot_repair(Oid database, const char* slot_name) {
    using pg::shared::Activity;
    const std::optional<RelayStatus> status = RelayStatus::claim(database, slot_name);
    if (!status)
        return;
    worker::connect(database);

    std::string failure;
    try {
        worker::unwind_on_terminate();
        slot::repair(slot_name, [&](const char* hold_up) {
            status->update([&](Activity& activity) { activity.trouble.assign(hold_up); });
        });
        worker::finish_undisturbed();
    } catch (...) {
        worker::finish_undisturbed();
        failure = worker::recover();
    }

    bool is_news = false;
    status->update([&](Activity& activity) {
        const auto before = activity.failure;
        activity.failure.assign(failure);
        activity.ended_in_order = failure.empty();
        is_news = activity.failure.view() != before.view();
    });
    if (is_news && !failure.empty())
        pg::report(WARNING, "pg_outbox cannot prepare replication slot " + in_quotes(slot_name) +
                                ", and will try again: " + failure);
}

} // namespace outbox
