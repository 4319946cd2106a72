#pragma once

#include <span>

#include "decoder/rows/row_reader.hpp"

namespace outbox {

// Makes events of the changes to a table of register_cdc(). A result lasts until the next call, and views
// the current memory context. A change that gives no event comes back with a defect.
class ChangeReader {
public:
    // An insert, update or delete. An update of the key comes back as a create, if the table has those;
    // see read_removal().
    const StoredEvent& read(const OutboxRow& row);
    // For an update: the delete of the old key, or nullptr if the key has stayed.
    const StoredEvent* read_removal(const OutboxRow& row);
    // `version` tells this version of the row from any other.
    const StoredEvent& read_snapshot(const OutboxRow& row, std::string_view version, SnapshotMark mark);
    // `partition` is nullptr if the whole table was truncated. Otherwise `emptied` has its leaves.
    const StoredEvent& read_truncate(const OutboxRow& row, Relation partition, std::span<const Oid> emptied);

    // What the last event of read() or read_removal() did, if its table's key can be shared.
    const std::optional<RowStep>& step() const { return step_; }

private:
    void start(const OutboxRow& row, Op op);
    const StoredEvent& finish(const OutboxRow& row);
    template <typename Body>
    void guarded(const OutboxRow& row, const DeformedRow& payload, Body body);
    void load(const OutboxRow& row);
    void write_payload(const RowLayout& layout, const DeformedRow& row);
    void add_header(std::string_view name);
    void name_partition(const OutboxTable& table);
    void note_step(const OutboxRow& row, const RowLayout& layout);

    DeformedRow new_row_;
    DeformedRow old_row_;
    std::optional<std::string_view> new_key_;
    std::optional<std::string_view> old_key_;
    bool changes_key_ = false;
    std::optional<RowStep> step_;

    StoredEvent event_;
    RowChange change_;
    std::string defect_;
    Buffer id_, new_key_text_, old_key_text_, headers_, payload_, exact_, old_values_, old_exact_;
};

} // namespace outbox
