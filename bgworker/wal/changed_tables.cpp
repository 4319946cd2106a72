#include "bgworker/wal/changed_tables.hpp"

#include "pg/catalog/registry.hpp"
#include "pg/internals/historic_snapshot.hpp"

extern "C" {
#include "catalog/dependency.h"
#include "catalog/pg_class.h"
#include "utils/lsyscache.h"
}

namespace outbox {

// It opens no table but the registry. Opening a user_catalog_table that has since been dropped would fail.
ChangedTable find_changed_table(std::uint64_t relfilenode) {
    if (relfilenode == HeapChange::no_relfilenode)
        return {};
    Oid table = InvalidOid;
    const Oid relation = pg::call([&] {
        const Oid found = pg::relation_by_relfilenode(relfilenode);
        int32 column = 0;
        if (!OidIsValid(found) || get_rel_relkind(found) != RELKIND_TOASTVALUE)
            table = found;
        else // Despite its name, this finds what any relation depends on.
            sequenceIsOwned(found, DEPENDENCY_INTERNAL, &table, &column);
        return found;
    });
    const Oid registry = pg::find_registry();
    if (!OidIsValid(table) || !OidIsValid(registry))
        return {};
    const std::optional<pg::Registration> registration = pg::find_registration(registry, table);
    if (!registration)
        return {.kind = ChangedTable::Kind::other};
    if (table != relation)
        return {.kind = ChangedTable::Kind::outbox, .outbox = registration->outbox};
    return {ChangedTable::Kind::outbox, registration->outbox,  registration->inserts,
            registration->updates,      registration->deletes, registration->cdc};
}

// As in decoder/plugin.cpp, which makes a speculative insert's event when that is confirmed.
std::uint64_t ChangedTable::ordinals_of(const HeapChange& change) const {
    switch (change.kind) {
    case HeapChange::Kind::insert:
    case HeapChange::Kind::confirmation:
        return inserts ? change.rows : 0;
    case HeapChange::Kind::update:
        return updates ? (cdc && change.has_old_row ? 2 : 1) : 0;
    case HeapChange::Kind::remove:
        return deletes ? 1 : 0;
    default:
        return 0;
    }
}

const ChangedTable& CommittedTables::find(LogicalDecodingContext* context, std::uint64_t relfilenode) {
    if (const auto known = known_.find(relfilenode); known != known_.end())
        return known->second;
    ChangedTable table;
    pg::with_committed_catalogs(context, [&] { table = find_changed_table(relfilenode); });
    return known_[relfilenode] = table;
}

} // namespace outbox
