#pragma once

#include "bgworker/catchup/running_transactions.hpp"
#include "bgworker/wal/wal_filter.hpp"
#include "bgworker/worker.hpp"
#include "pg/boundary.hpp"

extern "C" {
#include "replication/logical.h"
}

namespace outbox {

// Reads local WAL, and waits for what is not flushed yet.
XLogReaderRoutine blocking_wal_routine();

// Feeds the acquired slot's WAL to the output plugin a record at a time, and never waits for more.
class WalReader {
public:
    // What the relay must know of a record before it is decoded.
    struct Record {
        XLogRecPtr end = InvalidXLogRecPtr;
        TimestampTz commit_time = 0; // of a commit
        TransactionId reconfigured_by =
            InvalidTransactionId; // a commit that changed pg_outbox's configuration
        // A list of running transactions can give a boundary, before which all has committed earlier in the
        // WAL.
        std::shared_ptr<const std::string> boundary;
        pg::FullXid oldest_running = 0; // of that boundary
    };

    // `registry` is the table whose invalidation announces a change of configuration.
    WalReader(Oid registry, WalFilter::Stream& stream);

    // outbox.skip_foreign_wal, which cannot change in the middle of a transaction.
    bool is_skipping() const { return filter_.has_value(); }

    // Takes in newly flushed WAL, as far as synchronized_standby_slots allows.
    void extend();
    bool has_more() const { return !reached_end_ && position_ < readable_end_; }
    XLogRecPtr readable_end() const { return readable_end_; }
    bool is_waiting_for_standbys() const { return awaited_end_ > readable_end_; }

    // Nothing at the end of what is readable.
    std::optional<Record> next();
    void decode();

private:
    static int read_page(XLogReaderState* reader, XLogRecPtr page, int needed, XLogRecPtr record,
                         char* buffer);
    Record inspect(XLogReaderState* reader);

    // The server gives read_page() no pointer of ours, and a process has one slot.
    static inline XLogRecPtr readable_end_ = InvalidXLogRecPtr;
    static inline bool reached_end_ = false;

    Oid registry_;
    std::optional<WalFilter> filter_; // without it, the server gets every record as it is
    RunningTransactions running_;
    xl_xact_parsed_commit commit_{};
    TransactionId committed_ = InvalidTransactionId; // if the record is a commit
    LogicalDecodingContext* context_ = nullptr;
    XLogRecPtr position_ = InvalidXLogRecPtr;
    XLogRecPtr awaited_end_ = InvalidXLogRecPtr;
};

} // namespace outbox
