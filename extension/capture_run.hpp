#pragma once

#include "extension/capture.hpp"
#include "extension/predicate.hpp"
#include "extension/transform.hpp"

namespace outbox {

// A capture's predicates and transform, ready for the rows of one table or partition. Like any expression's
// state it lasts one statement. Plain data that lives in the current memory context, used inside pg::call().
class CaptureRun {
public:
    CaptureRun(const Capture& capture, Relation table);

    const Capture& capture() const { return *capture_; }
    bool meets_condition(TupleTableSlot* row) const;
    bool is_softly_deleted(TupleTableSlot* row) const;

    // These are for a capture that is no aggregate.
    void add_change(ChangedRow change) const;
    // Returns the number of events.
    std::uint64_t add_snapshot(TupleTableSlot* row, OutboxWriter& outbox) const;

private:
    void add_event_of(ChangedRow change) const;
    const Operation* classify(ChangedRow change) const;

    const Capture* capture_;
    Oid owner_ = InvalidOid; // only if there is something to run as the owner
    std::optional<Predicate> condition_;
    std::optional<Predicate> update_when_;
    std::optional<Predicate> deleted_when_;
    std::optional<Transform> transform_;
};

} // namespace outbox
