#pragma once

#include <unordered_map>

#include "bgworker/wal/heap_change.hpp"

extern "C" {
#include "replication/logical.h"
}

namespace outbox {

// The table that a WAL record has changed, as it was then. The record names only a relfilenode. That of a
// TOAST table counts for its main table.
struct ChangedTable {
    enum class Kind : std::uint8_t { unknown, other, outbox };

    // How many ordinals the output plugin would give out for the change.
    std::uint64_t ordinals_of(const HeapChange& change) const;

    Kind kind = Kind::unknown;
    Oid outbox = InvalidOid;
    // What makes events. All false for a TOAST table.
    bool inserts = false;
    bool updates = false;
    bool deletes = false;
    bool cdc = false;
};

using ChangedTables = std::unordered_map<std::uint64_t, ChangedTable>; // by pg::RelationLocator::key()

// Under a historic snapshot.
ChangedTable find_changed_table(std::uint64_t relfilenode);

// Finds tables by what had committed before the record being read, and remembers them. Today's catalogs would
// miss a table that has been detached or unregistered since.
class CommittedTables {
public:
    // Only if pg::snapshot_builder::can_read_catalogs().
    const ChangedTable& find(LogicalDecodingContext* context, std::uint64_t relfilenode);
    void forget() { known_.clear(); }

private:
    ChangedTables known_;
};

} // namespace outbox
