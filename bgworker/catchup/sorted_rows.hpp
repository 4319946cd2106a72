#pragma once

#include <span>

#include "bgworker/catchup/scan_cursor.hpp"
#include "decoder/outbox_table.hpp"
#include "engine/event_types.hpp"
#include "pg/catalog/deleted_rows.hpp"

extern "C" {
#include "utils/sortsupport.h"
#include "utils/tuplesort.h"
}

namespace outbox {

// A visible row or the copy of a deleted one, offered to a leaf's selection.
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
    bool sends_deleted_rows = false;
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
        Op change;       // remove for the second event of a deleted row, where the table has those
        RowPlace place;
        bool ends_row;       // false while another event of the same row is to come
        bool is_past_cursor; // false for a row that has moved to before it
        bool is_last;
    };

    // The leaves must have the same type of order column.
    SortedRows(std::span<ScanLeaf> leaves, const std::string& slot_name, bool needs_rows);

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

    // Where a sorted row is read from, and which events it gives.
    struct Source {
        std::uint64_t location = 0;
        std::uint64_t copy = 0; // the location of a deleted row's copy; 0 for a row of the table
        bool gives_create = true;
        bool gives_remove = false;
    };

    void open(ScanLeaf& leaf, Oid registry, bool needs_rows);
    void begin_sort();
    void add_rows(int index);
    void add_deleted_row(int index, const pg::DeletedRow& row, NullableDatum last_key);
    void add_row(int index, HeapTuple tuple, Source source, NullableDatum last_key);

    std::vector<OpenLeaf> open_;
    pg::DeletedRows deleted_;
    bool owes_remove_ = false; // for the row in output_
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
