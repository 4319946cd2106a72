#pragma once

#include "pg/server.hpp"

extern "C" {
#include "access/xact.h"
#include "replication/logical.h"
}

// What the relay asks of decoding's snapshot builder, and tells it. All of it runs inside pg::call().
namespace outbox::pg::snapshot_builder {

// Whether the catalogs can be read as of the context's record. Before the slot's position, vacuum may have
// removed the rows of that time.
bool can_read_catalogs(LogicalDecodingContext* context);

// The historic snapshot with all that committed before the context's record.
Snapshot current_snapshot(LogicalDecodingContext* context);

// Works around a fault of the server. A slot is being created, and a transaction runs CREATE TABLE and
// commits while the builder still waits for older ones. The builder overlooks that commit, so its first
// snapshot lacks the table: decoding fails on it for ever, or misses a registration.
//
// Call it for each commit record with invalidations, before that is decoded. It does nothing once the
// builder is consistent.
void note_early_catalog_change(LogicalDecodingContext* context, TransactionId xid,
                               const xl_xact_parsed_commit& commit);

} // namespace outbox::pg::snapshot_builder
