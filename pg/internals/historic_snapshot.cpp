#include "pg/internals/historic_snapshot.hpp"

#include <algorithm>
#include <cstring>

#include "pg/compat.hpp"
#include "pg/internals/reorder_buffer.hpp"
#include "pg/internals/snapshot_builder.hpp"

extern "C" {
#include "utils/inval.h"
#include "utils/snapmgr.h"
}

namespace outbox::pg {
namespace {

void under_snapshot(Snapshot snapshot, HTAB* tuple_cids, const std::function<void()>& body) {
    struct Teardown {
        ~Teardown() { TeardownHistoricSnapshot(false); }
    };
    MemoryContext outer = CurrentMemoryContext;
    {
        call([&] {
            StartTransactionCommand();
            SetupHistoricSnapshot(snapshot, tuple_cids);
        });
        const Teardown teardown;
        body();
    }
    call(AbortCurrentTransaction);
    MemoryContextSwitchTo(outer);
}

// An entry of the table by which a historic snapshot learns in which command a catalog row came and went.
// The server declares it privately, as ReorderBufferTupleCidEnt.
struct TupleCid {
    struct Key {
        FileLocator file_locator;
        ItemPointerData tid;
    } key;
    CommandId cmin;
    CommandId cmax;
    CommandId combocid;
};

HTAB* collect_tuple_cids(const ReorderBufferTXN& transaction, MemoryContext memory) {
    HASHCTL control{};
    control.keysize = sizeof(TupleCid::Key);
    control.entrysize = sizeof(TupleCid);
    control.hcxt = memory;
    HTAB* table = hash_create("pg_outbox tuple cids", static_cast<long>(transaction.ntuplecids), &control,
                              HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
    const dlist_node* end = &transaction.tuplecids.head;
    for (const dlist_node* node = end->next; node != nullptr && node != end; node = node->next) {
        const auto* change = reinterpret_cast<const ReorderBufferChange*>(
            reinterpret_cast<const char*>(node) - offsetof(ReorderBufferChange, node));
        const auto& cids = change->data.tuplecid;
        TupleCid::Key key;
        std::memset(&key, 0, sizeof key); // its padding is hashed too
#if PG_VERSION_NUM >= 160000
        key.file_locator = cids.locator;
#else
        key.file_locator = cids.node;
#endif
        key.tid = cids.tid;
        // The last word counts: a row's place can be used again once a rollback has freed it.
        auto* entry = static_cast<TupleCid*>(hash_search(table, &key, HASH_ENTER, nullptr));
        entry->cmin = cids.cmin;
        entry->cmax = cids.cmax;
        entry->combocid = cids.combocid;
    }
    return table;
}

} // namespace

void with_committed_catalogs(LogicalDecodingContext* context, const std::function<void()>& body) {
    under_snapshot(call([&] { return snapshot_builder::current_snapshot(context); }), nullptr, body);
}

TransactionCatalogs::TransactionCatalogs(LogicalDecodingContext* context, TransactionId top,
                                         XLogRecPtr first_lsn,
                                         std::span<const TransactionId> committed_children)
    : transaction_(*call([&] { return &reorder_buffer::find_transaction(context, top, first_lsn); })),
      xids_(committed_children.begin(), committed_children.end()) {
    xids_.push_back(top);
    std::ranges::sort(xids_);
    call([&] {
        snapshot_ = *snapshot_builder::current_snapshot(context);
        tuple_cids_ = collect_tuple_cids(transaction_, memory_.get());
    });
    // Or else a scan would copy it, as if it were an ordinary snapshot, and free that when it ends.
    snapshot_.copied = true;
    snapshot_.active_count = 1;
    snapshot_.regd_count = 0;
    snapshot_.subxip = xids_.data();
    snapshot_.subxcnt = static_cast<int32>(xids_.size());
}

void TransactionCatalogs::read(CommandId command, const std::function<void()>& body) {
    snapshot_.curcid = command;
    invalidate_caches();
    under_snapshot(&snapshot_, tuple_cids_, body);
    invalidate_caches();
}

// The caches hold the catalogs of one moment, and this transaction's differ by what it has invalidated.
void TransactionCatalogs::invalidate_caches() const {
    constexpr uint32 most_messages = 2000; // beyond that, starting afresh is quicker
    call([&] {
        if (transaction_.ninvalidations > most_messages)
            return InvalidateSystemCaches();
        for (uint32 i = 0; i < transaction_.ninvalidations; ++i)
            LocalExecuteInvalidationMessage(&transaction_.invalidations[i]);
    });
}

void leave_decoding_for(const std::function<void()>& body) {
    Snapshot snapshot = GetCatalogSnapshot(InvalidOid);
    HTAB* tuple_cids = HistoricSnapshotGetTupleCids();
    TeardownHistoricSnapshot(false);
    AbortCurrentTransaction();
    body();
    SetupHistoricSnapshot(snapshot, tuple_cids);
    StartTransactionCommand();
}

} // namespace outbox::pg
