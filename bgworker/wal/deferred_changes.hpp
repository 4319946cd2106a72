#pragma once

#include <vector>

#include "bgworker/wal/changed_tables.hpp"

namespace outbox {

// The changes of one transaction that wait in the WAL for its commit. This holds where they are and which
// tables they touch, so its size does not grow with their number.
class DeferredChanges {
public:
    // From the start of one record to the start of another. It may take in other transactions' records.
    struct Span {
        XLogRecPtr first;
        XLogRecPtr last;
    };

    // The changes between two of the transaction's own catalog changes.
    struct Stage {
        XLogRecPtr first;
        CommandId command; // the one after the last catalog change; FirstCommandId before any
        ChangedTables tables;
    };

    bool is_empty() const { return spans_.empty(); }
    void add(XLogRecPtr lsn, std::uint64_t relfilenode, CommandId command);

    const std::vector<Span>& spans() const { return spans_; }
    std::vector<Stage>& stages() { return stages_; }
    // nullptr for a change that was not added.
    const ChangedTable* table_of(XLogRecPtr lsn, std::uint64_t relfilenode) const;

private:
    void join_spans();

    std::vector<Span> spans_;
    std::vector<Stage> stages_;
    std::uint64_t widest_gap_ = XLOG_BLCKSZ; // within a span
};

} // namespace outbox
