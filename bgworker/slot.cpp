#include "bgworker/slot.hpp"

#include "bgworker/slot_start.hpp"
#include "bgworker/wal_reader.hpp"
#include "common/spelling.hpp"
#include "pg/boundary.hpp"
#include "pg/compat.hpp"
#include "pg/report.hpp"

extern "C" {
#include "access/xact.h"
#include "storage/proc.h"
#include "utils/inval.h"
}

namespace outbox::slot {
namespace {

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

void replace(const StreamConfig& config, Delivery& delivery) {
    delivery.hold_up = "creating the replication slot, which waits for running write transactions to end";
    delivery.exchange();
    const pg::Boundary start = create(config.slot_name.c_str());
    delivery.hold_up.clear();
    pg::call([&] { pg::acquire_slot(config.slot_name.c_str()); });

    // A table that a commit before the slot's start has registered must be seen below.
    while (!start.is_visible())
        delivery.wait(worker::Milliseconds(10));
    worker::transaction([&] {
        pg::query("SELECT outbox._slot_created($1, outbox._keep_boundary($2))",
                  {config.slot_name, start.text()});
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
        confirm(position);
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
    if (!query_value("SELECT outbox._finish_takeover($1, $2)", {name, source}).flag()) {
        drop(name);
        throw worker::Stop();
    }
    pg::call([&] { pg::acquire_slot(name.c_str()); });
    pg::report(LOG, "pg_outbox stream " + in_quotes(config.name) + " has taken over from replication slot " +
                        in_quotes(source) + ", which keeps WAL until it is dropped");
}

} // namespace

void open(const StreamConfig& config, Delivery& delivery) {
    std::optional<pg::Row> verdict;
    worker::transaction(
        [&] { verdict = pg::query("SELECT * FROM outbox._inspect_slot($1)", {config.slot_name}).at(0); });
    const pg::Row& row = verdict.value();
    if (row["usable"].flag()) {
        pg::call([&] { pg::acquire_slot(config.slot_name.c_str()); });
        if (!query_value("SELECT outbox._slot_acquired($1)", {config.slot_name}).flag())
            throw worker::Stop();
        return;
    }

    if (!row["notice"].is_null())
        pg::report(WARNING, "pg_outbox stream " + in_quotes(config.name) + ": " + row["notice"].text());
    drop(config.slot_name);
    if (row["must_stop"].flag())
        throw worker::Stop();
    std::vector<pg::Row> takeovers;
    worker::transaction([&] {
        takeovers = pg::query("SELECT source, confirmed - '0/0' AS confirmed FROM outbox._takeovers "
                              "WHERE stream = outbox._stream_of($1)",
                              {config.slot_name});
    });
    if (takeovers.empty())
        replace(config, delivery);
    else
        take_over(takeovers.front(), config, delivery);
}

// Only the slot's owner changes it, so reading needs no lock.
XLogRecPtr confirmed() {
    return MyReplicationSlot->data.confirmed_flush;
}

void confirm(XLogRecPtr lsn) {
    if (lsn <= confirmed())
        return;
    pg::call([&] {
        LogicalConfirmReceivedLocation(lsn);
        // Or else no checkpoint would save it.
        ReplicationSlotMarkDirty();
    });
}

std::uint64_t confirmed_bytes_kept() {
    return confirmed() - MyReplicationSlot->data.restart_lsn;
}

} // namespace outbox::slot
