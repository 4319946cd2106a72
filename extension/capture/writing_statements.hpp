#pragma once

#include "pg/server.hpp"

extern "C" {
#include "utils/relcache.h"
}

// Knows which statements are writing to which tables right now, one inside the other. The server fires a
// statement's AFTER triggers at its end, so what a trigger or a function writes meanwhile reaches a capture
// first. Everything here runs inside pg::call().
namespace outbox {

// What a statement writes to. All partitions count as one, since a row can reach them by any ancestor.
enum class WriteTarget : Oid {};

WriteTarget write_target(Relation table);

// Whether a statement around the innermost one writes there, and so may have changes that are not captured
// yet.
bool is_written_by_outer_statement(WriteTarget target);

// False in a subscription's worker, which writes without statements.
bool has_writing_statement();

// No hook sees a subscription's first copy of a table, or the start of the statement that loads the library.
// This tells a trigger of `table` whether such a statement may lie around its own.
bool is_in_unknown_statement(Relation table);

// Whether SET CONSTRAINTS may have deferred one in this transaction.
bool may_have_deferred_constraints();

// Around writes that do not go through the executor, and may reach any table. `statement` is any address that
// tells it from the others. After an error, the abort ends it.
void begin_writing(const void* statement);
void end_writing(const void* statement);
// The same, after adding the events that have waited for it.
void finish_writing(const void* statement);

} // namespace outbox
