#pragma once

#include <span>

#include "bgworker/wal/deferred_changes.hpp"
#include "bgworker/wal/subtransactions.hpp"

namespace outbox {

// Stands between the WAL and the server's decoding, which would copy every change of the database into
// the reorder buffer, and spill it to disk, before the plugin could refuse it. A change is
//  - skipped, if its table is no outbox;
//  - buffered, if the stream carries its table and a top-level transaction wrote it;
//  - otherwise deferred, with the rest of its transaction: it stays in the WAL. At the commit it is known
//    which savepoints were rolled back, what the transaction's DDL did and what the stream carries, and
//    only then is it read again, if it is wanted.
// The reorder buffer hears of no subtransaction that leaves the catalogs alone. It spends memory on each,
// and beyond logical_decoding_work_mem a file, and time that grows with the square of their number.
//
// Used inside pg::call(), and only while outbox.skip_foreign_wal is on.
class WalFilter {
public:
    class Stream {
    public:
        virtual ~Stream() = default;

        virtual bool carries(Oid outbox) const = 0;
        // For a commit that has changed an outbox, also one that is not carried.
        virtual void note_commit(TransactionId transaction) = 0;
        // Now and then during a long commit, outside any transaction.
        virtual void keep_in_touch() = 0;
    };

    WalFilter(LogicalDecodingContext* context, Stream& stream);

    // Has the context's record decoded, or passes over it. Every record must come through here.
    void decode();
    void commit(TransactionId xid, const xl_xact_parsed_commit& commit);

private:
    struct Transaction {
        RowRecords rows;
        DeferredChanges deferred;
        CommandId command = FirstCommandId; // the one after its last catalog change
        std::uint64_t last_catalog = 0;     // the relfilenode of that change
        std::uint64_t weight = 0;           // of what was buffered since the last waypoint
    };

    void decode_other(TransactionId top);
    void decode_change(const HeapChange& change, TransactionId top);
    std::optional<bool> is_wanted_now(const Transaction& transaction, const HeapChange& change, bool is_top);
    bool is_wanted(const ChangedTable& table) const;
    void buffer(Transaction& transaction, const HeapChange& change, std::uint64_t skipped_ordinals);

    // Fills in the tables of the deferred changes, and says whether any of those is wanted.
    bool find_tables(DeferredChanges& deferred, TransactionId top, std::span<const TransactionId> children);
    void buffer_deferred(Transaction& transaction, TransactionId top,
                         std::span<const TransactionId> children);
    void forget(TransactionId top);
    void return_memory();

    LogicalDecodingContext* context_;
    Stream& stream_;
    XLogReaderState* second_reader_ = nullptr; // of deferred changes
    Subtransactions subtransactions_;
    CommittedTables committed_tables_;
    std::unordered_map<TransactionId, Transaction> transactions_; // by top level
    Size most_buffered_ = 0;                                      // since memory was last returned
};

} // namespace outbox
