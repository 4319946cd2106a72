// On a former primary that starts as a standby, one per database whose streams left slots there. Nothing
// moves those slots, so they would keep all WAL from now on. It drops each once the new primary has taken its
// stream over, and exits when none is left. Until then the server may be promoted again, and the slot is the
// stream's best start.
#include <map>
#include <set>

#include <unistd.h>

#include "bgworker/slot/slot.hpp"
#include "bgworker/slot/slot_origin.hpp"
#include "bgworker/workers.hpp"
#include "common/spelling.hpp"
#include "pg/report.hpp"

extern "C" {
#include "access/xlog.h"
}

namespace outbox {
namespace {

using worker::Clock;

// Where the stream goes on with a copied slot, whoever copied it will probably move this one along too, and
// Patroni restarts a standby to copy a slot again. From 17 on the server does the copying, and this slot is
// in its way.
constexpr std::chrono::seconds patience_with_manager{PG_VERSION_NUM < 170000 ? 60 : 0};

std::vector<slot::Origin> slots_of(Oid database) {
    std::vector<slot::Origin> origins = slot::marked_slots();
    std::erase_if(origins, [&](const slot::Origin& origin) { return origin.database != database; });
    return origins;
}

class SlotCleaner {
public:
    void examine(const slot::Origin& origin) {
        Verdict verdict = Verdict::keep;
        if (!worker::try_transaction([&] { verdict = judge(origin); }))
            return;
        if (verdict == Verdict::leave_to_others)
            slot::unmark(origin.slot_name);
        if (verdict == Verdict::drop && pg::call(RecoveryInProgress) &&
            slot::drop_if_inactive(origin.slot_name))
            pg::report(LOG, "pg_outbox dropped replication slot " + in_quotes(origin.slot_name) +
                                ", which was left from this server's time as a primary");
    }

private:
    enum class Verdict : std::uint8_t { keep, drop, leave_to_others };

    struct Watch {
        XLogRecPtr first_position;
        Clock::time_point last_in_step = Clock::now();
    };

    Verdict judge(const slot::Origin& origin) {
        const std::vector<pg::Row> slots =
            pg::query("SELECT confirmed_flush_lsn - '0/0' AS position, to_jsonb(s) @> '{\"synced\": true}' "
                      "AS is_synced FROM pg_replication_slots s WHERE slot_name = $1",
                      {origin.slot_name});
        if (slots.empty())
            return Verdict::keep;
        const XLogRecPtr position = slots.front()["position"].number();
        Watch& watch = watches_.try_emplace(origin.slot_name, Watch{position}).first->second;
        // One that was synchronized before this server's promotion is the server's to synchronize again.
        if (position != watch.first_position || slots.front()["is_synced"].flag())
            return Verdict::leave_to_others;
        if (worker::awaits_update())
            return Verdict::keep;
        if (!worker::is_installed())
            return Verdict::drop;

        const std::vector<pg::Row> states = pg::query(
            "SELECT timeline > upper(lpad(to_hex($2::bigint), 8, '0')) COLLATE \"C\" AS is_taken_over, "
            "slot_is_ready, slot_start - '0/0' AS slot_start, settled_to - '0/0' AS settled_to "
            "FROM outbox._stream_states WHERE slot_name = $1",
            {origin.slot_name, origin.timeline});
        if (states.empty())
            return Verdict::drop;
        const pg::Row& state = states.front();
        if (!state["is_taken_over"].flag() || state["settled_to"].number() <= position)
            watch.last_in_step = Clock::now();
        if (!state["is_taken_over"].flag())
            return Verdict::keep;
        const bool goes_on_with_copy =
            state["slot_is_ready"].flag() && state["slot_start"].number() <= position;
        return goes_on_with_copy && Clock::now() < watch.last_in_step + patience_with_manager ? Verdict::keep
                                                                                              : Verdict::drop;
    }

    std::map<std::string, Watch> watches_;
};

} // namespace

// A primary becomes a standby only by a restart, so all such slots are known now.
void register_slot_cleaners() {
    if (access((std::string(DataDir) + "/" STANDBY_SIGNAL_FILE).c_str(), F_OK) != 0)
        return;
    std::set<Oid> databases;
    for (const slot::Origin& origin : slot::marked_slots())
        databases.insert(origin.database);
    for (const Oid database : databases) {
        BackgroundWorker description =
            worker::describe("outbox_slot_cleaner_main", "pg_outbox slot cleaner",
                             "pg_outbox slot cleaner for database " + std::to_string(database));
        description.bgw_start_time = BgWorkerStart_ConsistentState;
        description.bgw_restart_time = 10;
        description.bgw_main_arg = ObjectIdGetDatum(database);
        pg::call([&] { RegisterBackgroundWorker(&description); });
    }
}

// After an error, such as a conflict with recovery, the postmaster starts it again.
void run_slot_cleaner(Oid database) {
    // Dropping a database drops its slots.
    if (slots_of(database).empty())
        return;
    worker::connect(database);
    for (SlotCleaner cleaner; pg::call(RecoveryInProgress); worker::wait(worker::Milliseconds(500))) {
        const std::vector<slot::Origin> origins = slots_of(database);
        if (origins.empty())
            return;
        for (const slot::Origin& origin : origins)
            cleaner.examine(origin);
    }
}

} // namespace outbox
