#pragma once

#include "pg/server.hpp"

extern "C" {
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
}

namespace outbox::pg {

// Of a partition, nearest first. Unlike get_partition_ancestors(), it goes on past a table that is being
// detached concurrently: transactions that began before still route rows there. Used inside pg::call().
inline List* partition_ancestors(Oid partition) {
    List* ancestors = NIL;
    while (has_superclass(partition)) {
        partition = get_partition_parent(partition, true);
        ancestors = lappend_oid(ancestors, partition);
    }
    return ancestors;
}

} // namespace outbox::pg
