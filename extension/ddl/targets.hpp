#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/parsenodes.h"
}

// What a command is about, and whether the extension uses any of it; see control/ddl/targets.sql. `owner` is
// the extension's. Used inside pg::call().
namespace outbox {

// InvalidOid if there is none. It takes no lock.
Oid find_table(const RangeVar* name);

// The first subcommand of this type, if the command is an ALTER TABLE that has one. Otherwise null.
const AlterTableCmd* find_subcommand(Node* command, AlterTableType type);

// Before a command, by the names in its parse tree.
bool names_concern_extension(Node* command, Oid owner);

// The literal of an array of the tables that a command names. NULL if it names other objects, or none.
const char* named_tables(Node* command);

// After ATTACH PARTITION, that partition. Otherwise InvalidOid.
Oid attached_partition(Node* command);

// After a command, the text of an array of its tables. Null if the extension uses none of them.
const char* touched_tables(Node* command, Oid owner);

// In sql_drop and in table_rewrite.
bool drop_concerns_extension(Oid owner);
bool rewrite_concerns_extension(Oid owner);

} // namespace outbox
