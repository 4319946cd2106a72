#pragma once

#include "pg/boundary.hpp"

extern "C" {
#include "access/genam.h"
#include "utils/rel.h"
}

// The table outbox._deleted_rows (control/catchup/deleted_rows.sql). All of this runs inside pg::call().
namespace outbox::pg {

// Copies a row that the current transaction has deleted from `leaf`, for the stream with that slot. It runs
// SQL, so it needs the extension owner's privileges and an SPI connection.
void store_deleted_row(Relation leaf, HeapTuple row, const char* slot_name);

struct DeletedRow {
    HeapTuple tuple = nullptr; // with the header and the location that it had in its table
    Oid relfilenode = InvalidOid;
    FullXid deleted_by = 0;
    XLogRecPtr copied_at = InvalidXLogRecPtr; // different for each copy
    ItemPointerData address{};                // of the copy
};

// The copies for one stream. Plain data, because a server error jumps past it.
class DeletedRows {
public:
    // Locks the table, which must happen before the snapshot is taken.
    static DeletedRows open(const char* slot_name);
    void close() const;

    bool has_any(Oid leaf, Snapshot snapshot) const;

    // Each row is allocated in `row_memory`, which is emptied after its visit.
    template <typename Visit>
    void for_each(Relation leaf, Snapshot snapshot, MemoryContext row_memory, Visit visit) const {
        SysScanDesc scan = begin_scan(RelationGetRelid(leaf), snapshot);
        while (HeapTuple copy = systable_getnext(scan)) {
            MemoryContext outer = MemoryContextSwitchTo(row_memory);
            if (fits(copy, leaf))
                visit(read(copy));
            MemoryContextSwitchTo(outer);
            MemoryContextReset(row_memory);
        }
        systable_endscan(scan);
    }

    // A row that for_each() has given, perhaps under an earlier snapshot. Without a tuple if it is not there
    // now.
    DeletedRow fetch(Relation leaf, ItemPointerData address, Snapshot snapshot) const;

private:
    SysScanDesc begin_scan(Oid leaf, Snapshot snapshot) const;
    bool fits(HeapTuple copy, Relation leaf) const;
    DeletedRow read(HeapTuple copy) const;

    Relation table_ = nullptr;
    Oid index_ = InvalidOid;
    Datum slot_name_ = 0;
};

} // namespace outbox::pg
