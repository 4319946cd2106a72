#pragma once

#include "decoder/outbox_table.hpp"
#include "engine/stored_event.hpp"

namespace outbox {

// A row of an outbox, from the WAL or from the table.
struct OutboxRow {
    const OutboxTable& table;
    TupleDesc descriptor;
    HeapTuple tuple;       // nullptr for a delete that logged no row
    bool from_wal = false; // then a pointer to TOAST is no longer safe to follow
    HeapTuple old_tuple = nullptr;
    Op change = Op::create;
    std::int64_t commit_time = 0;
    std::uint64_t transaction_id = 0;
    Position position;
    const RowChange* wal = nullptr; // where in the WAL it is, if the table has a layout

    bool is_replayed = false; // newer events of its key may have been sent already

    RowChange context() const;
};

class RowReader {
public:
    // The result lasts until the next call, and views the row and the current memory context.
    // A row that gives no event comes back with a defect.
    const StoredEvent& read(const OutboxRow& row);

private:
    void read_fields(const OutboxRow& row);
    void deform(const OutboxRow& row);
    bool has(const std::optional<OutboxColumn>& column);
    bool has(const OutboxColumn& column);
    std::optional<std::string_view> text(const std::optional<OutboxColumn>& column, Buffer& scratch);
    void read_headers(const OutboxTable& table);
    void read_payload(const OutboxRow& row);
    void describe(const OutboxRow& row);
    void keep_unwritable_payload(const OutboxRow& row);

    DeformedRow row_;
    StoredEvent event_;
    std::string defect_;
    Buffer id_, change_id_, type_, key_, op_, headers_, header_, payload_;

    // For a table with a layout.
    std::unique_ptr<DeformedRow> old_row_;
    RowChange change_;
    Buffer values_, exact_, old_values_, old_exact_, row_key_;
};

} // namespace outbox
