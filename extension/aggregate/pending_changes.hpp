#pragma once

#include "extension/aggregate/changed_roots.hpp"

// Triggers only note which rows of an aggregate have changed. The events are built just before the commit or
// PREPARE, after all deferred triggers. Everything here runs inside pg::call().
namespace outbox {

// A row of outbox._aggregate_children, for one table or partition.
struct ChildLink {
    Oid root = InvalidOid;
    const char* event_type = nullptr;
    Oid child = InvalidOid;
    std::span<const int> columns;
};

// It has no root if the trigger belongs to no child of an aggregate.
const ChildLink& child_link(Relation table, const Trigger& trigger);

// Notes the changes of one table or partition. Plain data that lasts one statement.
class ChangeRecorder {
public:
    static ChangeRecorder for_root(const CaptureRun& run, Relation table);
    // Nothing if the trigger belongs to no child of an aggregate.
    static std::optional<ChangeRecorder> for_child(Relation table, const Trigger& trigger);

    void add_change(ChangedRow change) const;
    void add_snapshot(TupleTableSlot* row) const;

private:
    ChangeRecorder(const CaptureRun* root, std::size_t source, std::span<const int> link)
        : root_(root), source_(source), link_(link) {}

    int presence(TupleTableSlot* row) const;
    void add(TupleTableSlot* row, const RootChange& change) const;

    const CaptureRun* root_; // null for a child
    std::size_t source_;
    std::span<const int> link_;
};

bool has_pending_changes();
// Adds the events for what has been noted so far, and returns how many. Until the transaction ends, it holds
// the locks of their roots.
std::uint64_t emit_pending_changes();

} // namespace outbox
