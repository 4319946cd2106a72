#include "decoder/table_cache.hpp"

extern "C" {
#include "utils/inval.h"
#include "utils/rel.h"
#include "utils/syscache.h"
}

namespace outbox {
namespace {

// The server cannot unregister a callback, so the callbacks serve whichever caches exist.
std::vector<TableCache*> live_caches;

} // namespace

TableCache::TableCache(bool needs_rows) : needs_rows_(needs_rows) {
    static bool registered = false;
    if (!std::exchange(registered, true))
        pg::call([] {
            CacheRegisterRelcacheCallback(invalidate_relation, 0);
            CacheRegisterSyscacheCallback(NAMESPACEOID, invalidate_names, 0);
            CacheRegisterSyscacheCallback(ENUMOID, invalidate_names, 0);
        });
    live_caches.push_back(this);
}

TableCache::~TableCache() {
    std::erase(live_caches, this);
}

const OutboxTable* TableCache::find(Relation relation) {
    if (std::exchange(all_stale_, false)) {
        entries_.clear();
        described_.clear();
    }
    Entry& entry = entries_[RelationGetRelid(relation)];
    if (entry.fresh)
        return entry.table.get();

    entry.table.reset();
    registry_ = pg::find_registry();
    if (OidIsValid(registry_))
        if (const auto registration = pg::find_registration(registry_, RelationGetRelid(relation)))
            entry.table = std::make_unique<OutboxTable>(relation, *registration, needs_rows_);
    if (entry.table && entry.table->layout && entry.table->layout->described != RelationGetRelid(relation))
        described_.insert(entry.table->layout->described);
    // A partition goes by the name of its outbox.
    if (entry.table && entry.table->outbox != RelationGetRelid(relation))
        described_.insert(entry.table->outbox);
    entry.fresh = true;
    return entry.table.get();
}

void TableCache::invalidate_relation(Datum /*argument*/, Oid relation) {
    for (TableCache* cache : live_caches) {
        // Until there is a registry, any relation may turn out to be it.
        cache->all_stale_ |= !OidIsValid(relation) || !OidIsValid(cache->registry_) ||
                             relation == cache->registry_ || cache->described_.contains(relation);
        if (const auto entry = cache->entries_.find(relation); entry != cache->entries_.end())
            entry->second.fresh = false;
    }
}

void TableCache::invalidate_names(Datum /*argument*/, int /*cache*/, uint32 /*hash*/) {
    for (TableCache* cache : live_caches)
        cache->all_stale_ = true;
}

} // namespace outbox
