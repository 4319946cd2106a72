#include "bgworker/wal/file_owners.hpp"

#include <algorithm>
#include <cstring>

#include "pg/catalog/registry.hpp"

extern "C" {
#include "catalog/dependency.h"
#include "catalog/pg_class.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

// An error leaves the transaction for the relay to abort.
template <typename Body>
void under_snapshot(Snapshot snapshot, HTAB* commands, Body body) {
    struct Teardown {
        ~Teardown() { TeardownHistoricSnapshot(false); }
    };
    MemoryContext outer = CurrentMemoryContext;
    {
        pg::call([&] {
            StartTransactionCommand();
            SetupHistoricSnapshot(snapshot, commands);
        });
        const Teardown teardown;
        body();
    }
    pg::call(AbortCurrentTransaction);
    MemoryContextSwitchTo(outer);
}

// It opens no table but the registry. Opening a user_catalog_table that has since been dropped would fail.
FileOwner find_owner(std::uint64_t file) {
    if (file == HeapChange::no_file)
        return {};
    Oid table = InvalidOid;
    const Oid relation = pg::call([&] {
        const Oid found = pg::relation_of_file(file);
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
        return {.kind = FileOwner::Kind::foreign};
    if (table != relation)
        return {.kind = FileOwner::Kind::outbox, .outbox = registration->outbox};
    return {FileOwner::Kind::outbox, registration->outbox,  registration->inserts,
            registration->updates,   registration->deletes, registration->cdc};
}

// An entry of the table by which a historic snapshot learns in which command a catalog row came and went.
// The server declares it privately, as ReorderBufferTupleCidEnt.
struct RowCommands {
    struct Key {
        pg::FileLocator file;
        ItemPointerData row;
    } key;
    CommandId cmin;
    CommandId cmax;
    CommandId combocid;
};

HTAB* collect_commands(const ReorderBufferTXN& transaction, MemoryContext memory) {
    HASHCTL control{};
    control.keysize = sizeof(RowCommands::Key);
    control.entrysize = sizeof(RowCommands);
    control.hcxt = memory;
    HTAB* table = hash_create("pg_outbox row commands", static_cast<long>(transaction.ntuplecids), &control,
                              HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
    const dlist_node* end = &transaction.tuplecids.head;
    for (const dlist_node* node = end->next; node != nullptr && node != end; node = node->next) {
        const auto* change = reinterpret_cast<const ReorderBufferChange*>(
            reinterpret_cast<const char*>(node) - offsetof(ReorderBufferChange, node));
        const auto& commands = change->data.tuplecid;
        RowCommands::Key key;
        std::memset(&key, 0, sizeof key); // its padding is hashed too
        key.file = pg::catalog_file(*change);
        key.row = commands.tid;
        // The last word counts: a row's place can be used again once a rollback has freed it.
        auto* entry = static_cast<RowCommands*>(hash_search(table, &key, HASH_ENTER, nullptr));
        entry->cmin = commands.cmin;
        entry->cmax = commands.cmax;
        entry->combocid = commands.combocid;
    }
    return table;
}

} // namespace

// As in decoder/plugin.cpp, which makes a speculative insert's event when that is confirmed.
std::uint64_t FileOwner::ordinals_of(const HeapChange& change) const {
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

bool CommittedCatalogs::are_readable(LogicalDecodingContext* context) {
    return SnapBuildCurrentState(context->snapshot_builder) == SNAPBUILD_CONSISTENT &&
           !SnapBuildXactNeedsSkip(context->snapshot_builder, context->reader->ReadRecPtr);
}

const FileOwner& CommittedCatalogs::owner_of(LogicalDecodingContext* context, std::uint64_t file) {
    if (const auto known = known_.find(file); known != known_.end())
        return known->second;
    FileOwner owner;
    under_snapshot(pg::call([&] { return pg::builder_snapshot(context->snapshot_builder); }), nullptr,
                   [&] { owner = find_owner(file); });
    return known_[file] = owner;
}

OwnCatalogs::OwnCatalogs(LogicalDecodingContext* context, const ReorderBufferTXN& transaction,
                         std::span<const TransactionId> committed_children)
    : transaction_(transaction), xids_(committed_children.begin(), committed_children.end()) {
    xids_.push_back(transaction.xid);
    std::ranges::sort(xids_);
    pg::call([&] {
        snapshot_ = *pg::builder_snapshot(context->snapshot_builder);
        commands_ = collect_commands(transaction, memory_.get());
    });
    // Or else a scan would copy it, as if it were an ordinary snapshot, and free that when it ends.
    snapshot_.copied = true;
    snapshot_.active_count = 1;
    snapshot_.regd_count = 0;
    snapshot_.subxip = xids_.data();
    snapshot_.subxcnt = static_cast<int32>(xids_.size());
}

void OwnCatalogs::look_up(CommandId command, FileOwners& files) {
    snapshot_.curcid = command;
    invalidate_caches();
    under_snapshot(&snapshot_, commands_, [&] {
        for (auto& [file, owner] : files)
            owner = find_owner(file);
    });
    invalidate_caches();
}

// The caches hold the catalogs of one moment, and this transaction's differ by what it has invalidated.
void OwnCatalogs::invalidate_caches() const {
    constexpr uint32 most_messages = 2000; // beyond that, starting afresh is quicker
    pg::call([&] {
        if (transaction_.ninvalidations > most_messages)
            return InvalidateSystemCaches();
        for (uint32 i = 0; i < transaction_.ninvalidations; ++i)
            LocalExecuteInvalidationMessage(&transaction_.invalidations[i]);
    });
}

} // namespace outbox
