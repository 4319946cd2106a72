#pragma once

#include <span>
#include <unordered_map>

#include "bgworker/wal/heap_change.hpp"
#include "pg/memory.hpp"

extern "C" {
#include "replication/logical.h"
}

namespace outbox {

// What a relation's file belonged to when a change was written to it.
struct FileOwner {
    enum class Kind : std::uint8_t { unknown, foreign, outbox };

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

using FileOwners = std::unordered_map<std::uint64_t, FileOwner>; // by pg::RelationFile::key()

// The owners under the snapshot builder's snapshot, which has what committed before the record being read.
// Today's catalogs would miss a table that has been detached or unregistered since.
class CommittedCatalogs {
public:
    // Only from the slot's position on. Before it, vacuum may have removed the catalog rows of the time.
    static bool are_readable(LogicalDecodingContext* context);

    const FileOwner& owner_of(LogicalDecodingContext* context, std::uint64_t file);
    void forget() { known_.clear(); }

private:
    FileOwners known_;
};

// The owners as a transaction saw them after its own DDL. For use at its commit record: before that, the
// catalog rows of a subtransaction could be rolled back and pruned while they are being read.
class OwnCatalogs {
public:
    OwnCatalogs(LogicalDecodingContext* context, const ReorderBufferTXN& transaction,
                std::span<const TransactionId> committed_children);

    // Fills in the owners, as of when the transaction had run the commands before `command`.
    void look_up(CommandId command, FileOwners& files);

private:
    void invalidate_caches() const;

    const ReorderBufferTXN& transaction_;
    pg::Memory memory_{"pg_outbox own catalogs"};
    std::vector<TransactionId> xids_;
    HTAB* commands_ = nullptr;
    // After an error, it stays registered until the transaction is aborted, when this object is gone.
    static inline SnapshotData snapshot_{};
};

} // namespace outbox
