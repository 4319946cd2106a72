#pragma once

#include <optional>

#include "pg/compat.hpp"

namespace outbox {

// A WAL record of which decoding would make a change in this database.
struct HeapChange {
    enum class Kind : std::uint8_t {
        insert, // also of several rows
        update,
        remove,
        truncate,
        toast_chunk,
        speculative_insert, // of ON CONFLICT, which one of the next two ends
        confirmation,
        cancellation,
    };

    static constexpr std::uint64_t no_relfilenode = 0; // of a TRUNCATE

    // Nothing for any other record.
    static std::optional<HeapChange> of(XLogReaderState* reader);

    Kind kind = Kind::insert;
    std::uint64_t relfilenode = no_relfilenode; // pg::RelationLocator::key()
    int rows = 1;
    bool has_old_row = false;
    bool ends_row = true; // whether the TOAST chunks before it are now used up
};

// A row can take several records: its TOAST chunks, the row, and the end of a speculative insert. The
// server fails on some subsets of them, such as chunks without their row, or a confirmation without its
// insert. This follows one transaction, and says where an earlier choice leaves none for the next record.
class RowRecords {
public:
    // Whether the server must get the change; nothing if that is open.
    std::optional<bool> must_buffer(const HeapChange& change, TransactionId xid) const;
    void note(const HeapChange& change, TransactionId xid, bool is_buffered);

private:
    TransactionId chunks_of_ = InvalidTransactionId; // the subtransaction whose chunks await their row
    std::uint64_t chunks_relfilenode_ = 0;
    bool chunks_are_buffered_ = false;
    bool speculation_is_buffered_ = false;
};

} // namespace outbox
