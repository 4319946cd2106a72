#pragma once

#include "pg/server.hpp"

extern "C" {
#include "catalog/indexing.h"
}

namespace outbox::pg {

// Adds a row and its index entries without the executor. Despite their names, these server functions do that
// for any heap with plain indexes. They pass over triggers, constraints and policies, so the caller must know
// that the table has none that matter. `indexes` is from CatalogOpenIndexes(), or null. Inside pg::call().
inline void insert_plainly(Relation table, HeapTuple row, CatalogIndexState indexes) {
    if (indexes != nullptr)
        CatalogTupleInsertWithInfo(table, row, indexes);
    else
        CatalogTupleInsert(table, row);
}

} // namespace outbox::pg
