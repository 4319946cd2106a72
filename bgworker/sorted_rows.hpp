#pragma once

#include <span>

#include "bgworker/scan_cursor.hpp"
#include "decoder/event_types.hpp"
#include "decoder/outbox_table.hpp"
#include "pg/boundary.hpp"

extern "C" {
#include "utils/sortsupport.h"
#include "utils/tuplesort.h"
}

namespace outbox {

// A visible row, offered to a leaf's selection.
struct Candidate {
    const OutboxTable& table;
    Relation relation;
    HeapTuple tuple;
    pg::FullXid next_xid;
};

struct ScanLeaf {
    bool sends(std::string_view event_type) const {
        return (!only_types || only_types->match(event_type)) &&
               !(former_types && former_types->match(event_type));
    }

    std::uint64_t token = 0; // the job's own name for it
    Oid leaf = InvalidOid;
    ScanCursor cursor;
    std::function<bool(const Candidate&)> selects; // runs inside pg::call()
    std::optional<EventTypePatterns> only_types;   // a later replay sends those that were gained since
    std::optional<EventTypePatterns> former_types; // left out by a replay of gained types
    bool has_snapshot = false; // it belongs to a table of register_cdc(), and is not known to be empty
};

// The selected rows of some leaf tables that their cursors have not passed, merged in order, under one
// snapshot. It reads the heap itself: planning a query would run the table owner's index expressions.
// It lives inside one transaction, whose end frees whatever close() has not.
class SortedRows {
public:
    struct Row {
        ScanLeaf& leaf;
        const OutboxTable& table;
        TupleDesc descriptor;
        Oid file;
        HeapTuple tuple; // in the current memory context
        RowPlace place;
        bool is_past_cursor; // false for a row that has moved to before it
        bool is_last;
    };

    // The leaves must have the same type of order column.
    SortedRows(std::span<ScanLeaf> leaves, bool needs_rows);

    std::optional<Row> next();
    pg::FullXid oldest_running() const { return oldest_running_; }
    // Whether someone waits for a lock that this scan holds.
    bool is_in_the_way() const;
    void close();

private:
    struct OpenLeaf {
        ScanLeaf* leaf;
        Relation relation;
        std::unique_ptr<OutboxTable> table;
        const OutboxColumn* key;
    };

    void open(ScanLeaf& leaf, Oid registry, bool needs_rows);
    void begin_sort();
    void add_rows(int index);
    void add_row(int index, HeapTuple tuple, NullableDatum last_key);

    std::vector<OpenLeaf> open_;
    Snapshot snapshot_ = nullptr;
    pg::FullXid next_xid_ = 0;
    pg::FullXid oldest_running_ = 0;
    std::uint64_t rows_left_ = 0;
    SortSupportData key_order_{};
    Tuplesortstate* sort_ = nullptr;
    TupleTableSlot* input_ = nullptr;
    TupleTableSlot* output_ = nullptr;
};

} // namespace outbox
