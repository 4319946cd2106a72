#pragma once

#include "extension/capture/capture.hpp"
#include "extension/capture/predicate.hpp"
#include "extension/capture/transform.hpp"
#include "extension/capture/waiting_events.hpp"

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
    // `waiting` is null if the events can be added at once.
    void add_change(Relation table, ChangedRow change, WaitingEvents* waiting) const;
    // Returns the number of events.
    std::uint64_t add_snapshot(TupleTableSlot* row, OutboxWriter& outbox) const;

private:
    void add_change_of_key(Relation table, ChangedRow change, WaitingEvents* waiting) const;
    void add_events(const Operation& operation, ChangedRow change, EventTarget target) const;
    const Operation* classify(ChangedRow change) const;

    const Capture* capture_;
    Oid owner_ = InvalidOid; // only if there is something to run as the owner
    std::optional<Predicate> condition_;
    std::optional<Predicate> update_when_;
    std::optional<Predicate> deleted_when_;
    std::optional<Transform> transform_;
};

} // namespace outbox
