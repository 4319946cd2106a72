#include "bgworker/slot/slot.hpp"

#include <algorithm>

#include "bgworker/injection_point.hpp"
#include "bgworker/slot/inherited_slot.hpp"
#include "bgworker/slot/slot_origin.hpp"
#include "bgworker/slot/slot_start.hpp"
#include "bgworker/wal/wal_reader.hpp"
#include "common/spelling.hpp"
#include "pg/boundary.hpp"
#include "pg/compat.hpp"
#include "pg/internals/slot_candidates.hpp"
#include "pg/report.hpp"

extern "C" {
#include "access/xact.h"
#include "storage/proc.h"
#include "utils/inval.h"
}

namespace outbox::slot {
namespace {

// A process has one slot.
XLogRecPtr confirmed_lsn = InvalidXLogRecPtr;
XLogRecPtr stored_lsn = InvalidXLogRecPtr;
XLogRecPtr storing_commit = InvalidXLogRecPtr;
std::uint64_t transactions_of_others = 0; // than relays that store their position
int stores_owed = 0;

void move_to(XLogRecPtr lsn) {
    if (lsn <= MyReplicationSlot->data.confirmed_flush)
        return;
    pg::call([&] {
        LogicalConfirmReceivedLocation(lsn);
        // Or else no checkpoint would save it.
        ReplicationSlotMarkDirty();
    });
}

// Returns the moment from which the new slot decodes. Waits for every transaction that has written.
pg::Boundary create(const char* name) {
    LogicalDecodingContext* context = nullptr;
    pg::call([&] {
        StartTransactionCommand();
        CheckLogicalDecodingRequirements();
        pg::create_ephemeral_slot(name);
        XLogReaderRoutine routine = blocking_wal_routine();
        context = CreateInitDecodingContext("pg_outbox", NIL, true, InvalidXLogRecPtr, &routine, nullptr,
                                            nullptr, nullptr);
        DecodingContextFindStartpoint(context);
    });
    pg::Boundary start = start_boundary(context->reader);
    pg::call([&] {
        FreeDecodingContext(context);
        ReplicationSlotPersist();
        // Until its release, a slot that built a snapshot holds back vacuum, unseen.
        ReplicationSlotRelease();
        CommitTransactionCommand();
        InvalidateSystemCaches();
    });
    return start;
}

void replace(const std::string& name, const HoldUp& report) {
    report("creating the replication slot, which waits for running write transactions to end");
    const pg::Boundary start = create(name.c_str());
    report("");
    pg::call([&] { pg::acquire_slot(name.c_str()); });

    // A table that a commit before the slot's start has registered must be seen below.
    while (!start.is_visible())
        worker::wait(worker::Milliseconds(10));
    worker::injection_point("slot-created");
    worker::transaction([&] {
        pg::query("SELECT outbox._slot_created($1, outbox._keep_boundary($2))", {name, start.text()});
    });
}

void drop(const std::string& name) {
    worker::transaction([&] {
        pg::query("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1",
                  {name});
    });
}

pg::Value query_value(const char* statement, std::initializer_list<pg::Value> parameters) {
    pg::Value value = std::nullopt;
    worker::transaction([&] { value = pg::query(statement, parameters).at(0).first(); });
    return value;
}

void copy(const std::string& source, const char* name, XLogRecPtr position) {
    worker::transaction([&] {
        pg::query("SELECT pg_copy_logical_replication_slot($1::name, $2::name, false, 'pg_outbox')",
                  {source, name});
        pg::call([&] {
            pg::enable_failover(name);
            pg::acquire_slot(name);
        });
        move_to(position);
        pg::call([] {
            ReplicationSlotSave();
            ReplicationSlotRelease();
        });
    });
}

void take_over(const pg::Row& takeover, const StreamConfig& config, Delivery& delivery) {
    const std::string& source = takeover["source"].text();
    const std::string& name = config.slot_name;
    for (;;) {
        const pg::Value verdict = query_value("SELECT outbox._judge_takeover($1, $2, $2)", {name, source});
        if (verdict.text() == "ready")
            break;
        if (verdict.text() == "stop")
            throw worker::Stop();
        delivery.hold_up = "waiting for the consumer of replication slot " + in_quotes(source) + " to stop";
        delivery.exchange();
        delivery.wait(worker::Milliseconds(200));
    }
    delivery.hold_up.clear();

    copy(source, name.c_str(), takeover["confirmed"].number());
    worker::injection_point("slot-copied");
    if (!query_value("SELECT outbox._finish_takeover($1, $2)", {name, source}).flag()) {
        drop(name);
        throw worker::Stop();
    }
    pg::call([&] { pg::acquire_slot(name.c_str()); });
    pg::report(LOG, "pg_outbox stream " + in_quotes(config.name) + " has taken over from replication slot " +
                        in_quotes(source) + ", which keeps WAL until it is dropped");
}

// Drops the slot unless it is usable.
pg::Row inspect(const std::string& name) {
    const std::optional<std::string> flaw = examine_if_inherited(name);
    std::optional<pg::Row> verdict;
    worker::transaction([&] {
        verdict = pg::query("SELECT * FROM outbox._inspect_slot($1, $2)", {name, flaw}).at(0);
    });
    const pg::Row& row = verdict.value();
    if (!row["notice"].is_null())
        pg::report(WARNING,
                   "pg_outbox stream " + in_quotes(row["stream"].text()) + ": " + row["notice"].text());
    if (!row["usable"].flag())
        drop(name);
    return row;
}

// After a crash, or as a copy on a promoted standby, the slot stands before the stored position.
void acquire(const std::string& name) {
    pg::call([&] { pg::acquire_slot(name.c_str()); });
    std::vector<pg::Row> rows;
    worker::transaction([&] {
        rows = pg::query(
            "SELECT settled_to - '0/0' AS settled_to, catalog_xmin FROM outbox._slot_acquired($1)", {name});
    });
    if (rows.empty())
        throw worker::Stop();
    move_to(rows.front()["settled_to"].number());
    if (const pg::Value& xmin = rows.front()["catalog_xmin"]; !xmin.is_null())
        pg::call([&] {
            LogicalIncreaseXminForSlot(MyReplicationSlot->data.confirmed_flush,
                                       static_cast<TransactionId>(xmin.number()));
        });
}

// After others' transactions even a quiet stream moves its slot: vacuum waits for that, and so does a
// standby's first copy.
void note_other_transactions() {
    const pg::FullXid next_xid = pg::next_xid();
    const std::uint64_t others = next_xid - pg::shared::Locked()->positions_stored;
    if (others > transactions_of_others) {
        transactions_of_others = others;
        // The server keeps one candidate at a time, and the one it has may be from before these.
        stores_owed = 2;
    }
}

// A standby that synchronizes the slot must have the stored position first, or its copy would seem to be
// ahead.
void follow_stored_position() {
    if (stored_lsn > MyReplicationSlot->data.confirmed_flush &&
        pg::call([] { return pg::standbys_have(storing_commit); }))
        move_to(stored_lsn);
}

} // namespace

bool start_without(const StreamConfig& config) {
    const XLogRecPtr now = pg::call([] { return GetFlushRecPtr(nullptr); });
    if (!query_value("SELECT outbox._start_without_slot($1, '0/0'::pg_lsn + $2::numeric)",
                     {config.slot_name, now})
             .flag())
        return false;
    drop(config.slot_name);
    confirmed_lsn = now;
    return true;
}

void finish_without(const StreamConfig& config) {
    worker::transaction([&] {
        config.stop_if_outdated();
        pg::query("SELECT outbox._finish_without_slot($1)", {config.slot_name});
    });
}

void open(const StreamConfig& config, Delivery& delivery) {
    const std::string& name = config.slot_name;
    delivery.phase = pg::shared::RelayState::starting;
    const pg::Row verdict = inspect(name);
    if (verdict["must_stop"].flag())
        throw worker::Stop();
    std::vector<pg::Row> takeovers;
    worker::transaction([&] {
        takeovers = pg::query("SELECT source, confirmed - '0/0' AS confirmed FROM outbox._takeovers "
                              "WHERE stream = outbox._stream_of($1)",
                              {name});
    });
    if (!takeovers.empty()) {
        take_over(takeovers.front(), config, delivery);
    } else if (verdict["usable"].flag()) {
        acquire(name);
    } else {
        replace(name, [&](const char* hold_up) {
            delivery.hold_up = hold_up;
            delivery.exchange();
        });
    }
    mark_as_primary(name);
    confirmed_lsn = stored_lsn = MyReplicationSlot->data.confirmed_flush;
}

void repair(const std::string& name, const HoldUp& report) {
    const pg::Row verdict = inspect(name);
    if (verdict["usable"].flag())
        acquire(name);
    else if (verdict["needs_wal"].flag())
        replace(name, report);
    else
        return;
    mark_as_primary(name);
}

bool drop_if_inactive(const std::string& name) {
    bool is_dropped = false;
    worker::try_transaction([&] {
        is_dropped = !pg::query("SELECT pg_drop_replication_slot(slot_name) FROM pg_get_replication_slots() "
                                "WHERE slot_name = $1 AND NOT active",
                                {name})
                          .empty();
    });
    return is_dropped;
}

XLogRecPtr confirmed() {
    return confirmed_lsn;
}

void confirm(XLogRecPtr lsn) {
    confirmed_lsn = std::max(confirmed_lsn, lsn);
    follow_stored_position();
}

void store_position(const std::function<void()>& body) {
    const XLogRecPtr position = confirmed_lsn;
    note_other_transactions();
    ++pg::shared::Locked()->positions_stored;
    stores_owed = std::max(stores_owed - 1, 0);
    worker::transaction([&] {
        body();
        pg::query("UPDATE outbox._stream_states SET settled_to = '0/0'::pg_lsn + $2::numeric, "
                  "catalog_xmin = $3::xid WHERE slot_name = $1",
                  {NameStr(MyReplicationSlot->data.name), position, pg::catalog_xmin_at(position)});
    });
    stored_lsn = position;
    storing_commit = XactLastCommitEnd;
    follow_stored_position();
}

// Storing is a transaction too, so no relay's store may ask for another: an idle cluster would never rest.
bool should_store(XLogRecPtr last_event) {
    note_other_transactions();
    if (confirmed_lsn <= stored_lsn)
        return false;

    const bool has_candidate = pg::has_slot_candidate_at(confirmed_lsn);
    const auto segment = static_cast<std::uint64_t>(wal_segment_size);
    return last_event > stored_lsn || confirmed_lsn - stored_lsn > segment ||
           (has_candidate && (stores_owed > 0 || confirmed_bytes_kept() > segment));
}

std::uint64_t confirmed_bytes_kept() {
    return confirmed() - MyReplicationSlot->data.restart_lsn;
}

} // namespace outbox::slot
