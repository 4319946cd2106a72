#pragma once

#include "extension/aggregate/pending_changes.hpp"

namespace outbox {

// What one row trigger does with the changes that one statement makes to one table or partition. Plain data
// that lives in the current memory context, used inside pg::call().
class ChangeHandler {
public:
    // Null if the trigger belongs to no capture and to no aggregate.
    static const ChangeHandler* make(Relation table, const Trigger& trigger);

    void handle(Relation table, ChangedRow change) const;

private:
    std::optional<CaptureRun> run_;          // not for the child of an aggregate
    std::optional<ChangeRecorder> recorder_; // for the tables of an aggregate
    Wait wait_ = Wait::none;
};

} // namespace outbox
