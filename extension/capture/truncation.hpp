#pragma once

#include "pg/server.hpp"

extern "C" {
#include "commands/trigger.h"
}

// What TRUNCATE means for captures and aggregates: their on_truncate.
//
// A hook reads the rows before the command runs, and knows all its tables. Triggers stand in where the hook
// cannot: in a subscription's worker, and in the statement that loads a library that is not preloaded. Each
// partition has one too (partition_triggers.cpp). Everything here runs inside pg::call().
namespace outbox {

void fire_truncate_trigger(const TriggerData& fired);

// Whether a TRUNCATE has read the table and has yet to empty it, as it is while its BEFORE triggers run.
// Fails where that cannot be told.
bool awaits_truncation(Relation table);

// A parallel pg_restore may create a partitioned table's triggers while it still loads the partitions, each
// in the transaction that truncates it. Only an owner, who could disable the trigger, can pose as that.
bool is_restoring_partition(Relation table, const Trigger& trigger);

// Whether this transaction has truncated or rewritten the table.
bool has_new_relfilenode(Relation table);

} // namespace outbox
