#pragma once

#include <unordered_map>
#include <unordered_set>

#include "decoder/outbox_table.hpp"

namespace outbox {

// Which relations are outboxes, as of the change being decoded. An invalidation can arrive in the
// middle of a change, so it only marks entries stale.
class TableCache {
public:
    explicit TableCache(bool needs_rows);
    TableCache(const TableCache&) = delete;
    TableCache& operator=(const TableCache&) = delete;
    ~TableCache();

    // nullptr for any other table. The result lasts until the next call.
    const OutboxTable* find(Relation relation);

private:
    struct Entry {
        bool fresh = false;
        std::unique_ptr<OutboxTable> table;
    };

    static void invalidate_relation(Datum argument, Oid relation);
    static void invalidate_names(Datum argument, int cache, uint32 hash);

    std::unordered_map<Oid, Entry> entries_;
    std::unordered_set<Oid> described_; // parents and captured tables, on which entries depend
    Oid registry_ = InvalidOid;
    bool needs_rows_;
    bool all_stale_ = false;
};

} // namespace outbox
