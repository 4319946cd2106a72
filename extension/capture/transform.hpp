#pragma once

#include "extension/capture/capture.hpp"

extern "C" {
#include "nodes/execnodes.h"
}

namespace outbox {

// A capture's transform. The trigger "<capture>:transform" holds the function, as others hold predicates.
// Plain data that lives in the current memory context. Use it inside pg::run_as() of the table's owner.
class Transform {
public:
    Transform(const Capture& capture, Relation table);

    // Adds the messages that the function makes of a change, and returns how many.
    std::uint64_t apply(const char* op, ChangedRow change, EventTarget target) const;

private:
    Datum describe(const char* op, ChangedRow change) const;
    void add_message(TupleTableSlot* message, const char* op, ChangedRow change, EventTarget target) const;

    const Capture* capture_;
    const char* schema_name_;
    const char* table_name_;
    ExprContext* context_;
    MemoryContext arguments_;
    SetExprState* call_;
    TupleTableSlot* message_;
    mutable bool has_stand_ins_ = false; // of the latest change; see common/json/jsonb_stand_ins.hpp
};

} // namespace outbox
