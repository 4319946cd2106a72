#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/execnodes.h"
}

namespace outbox {

// A capture's condition, update_when or deleted_when.
//
// Each is kept in the WHEN clause of a trigger that never fires: WHEN (false AND (predicate) IS TRUE). So the
// server follows renames, tracks what it depends on, maps it to partitions and dumps it, but does not run it,
// which it would do with the writer's privileges.
//
// Plain data that lives in the current memory context. Use it inside pg::run_as() of the table's owner.
class Predicate {
public:
    Predicate(Relation table, const char* trigger_name);

    bool holds(TupleTableSlot* old_row, TupleTableSlot* new_row) const;
    bool holds(TupleTableSlot* row) const { return holds(row, row); }

private:
    ExprState* expression_;
    ExprContext* context_;
};

// The expression that such a trigger holds.
Node* stored_predicate(Relation table, const char* trigger_name);
// The same, but null in place of an error.
Node* find_stored_predicate(Relation table, const char* trigger_name);

} // namespace outbox
