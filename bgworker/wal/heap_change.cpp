#include "bgworker/wal/heap_change.hpp"

namespace outbox {
namespace {

using Kind = HeapChange::Kind;

template <typename Body>
const Body& body_of(XLogReaderState* reader) {
    return *reinterpret_cast<const Body*>(XLogRecGetData(reader));
}

// Without its relfilenode. An insert or update that lacks its row is a system catalog's, or part of a
// rewrite.
std::optional<HeapChange> parse(XLogReaderState* reader) {
    const int action = XLogRecGetInfo(reader) & XLOG_HEAP_OPMASK;
    if (XLogRecGetRmid(reader) == RM_HEAP2_ID && action == XLOG_HEAP2_MULTI_INSERT) {
        const auto& insert = body_of<xl_heap_multi_insert>(reader);
        if ((insert.flags & XLH_INSERT_CONTAINS_NEW_TUPLE) == 0)
            return std::nullopt;
        return HeapChange{.rows = insert.ntuples, .ends_row = (insert.flags & XLH_INSERT_LAST_IN_MULTI) != 0};
    }
    if (XLogRecGetRmid(reader) != RM_HEAP_ID)
        return std::nullopt;

    switch (action) {
    case XLOG_HEAP_INSERT: {
        const uint8 flags = body_of<xl_heap_insert>(reader).flags;
        if ((flags & XLH_INSERT_CONTAINS_NEW_TUPLE) == 0)
            return std::nullopt;
        if ((flags & XLH_INSERT_ON_TOAST_RELATION) != 0)
            return HeapChange{.kind = Kind::toast_chunk, .ends_row = false};
        if ((flags & XLH_INSERT_IS_SPECULATIVE) != 0)
            return HeapChange{.kind = Kind::speculative_insert, .ends_row = false};
        return HeapChange{};
    }
    case XLOG_HEAP_UPDATE:
    case XLOG_HEAP_HOT_UPDATE: {
        const uint8 flags = body_of<xl_heap_update>(reader).flags;
        if ((flags & XLH_UPDATE_CONTAINS_NEW_TUPLE) == 0)
            return std::nullopt;
        return HeapChange{.kind = Kind::update, .has_old_row = (flags & XLH_UPDATE_CONTAINS_OLD) != 0};
    }
    case XLOG_HEAP_DELETE: {
        const uint8 flags = body_of<xl_heap_delete>(reader).flags;
        if ((flags & XLH_DELETE_IS_SUPER) != 0)
            return HeapChange{.kind = Kind::cancellation};
        // An update deletes its old chunks between the new ones and the row.
        return HeapChange{
            .kind = Kind::remove, .has_old_row = (flags & XLH_DELETE_CONTAINS_OLD) != 0, .ends_row = false};
    }
    case XLOG_HEAP_CONFIRM:
        return HeapChange{.kind = Kind::confirmation};
    case XLOG_HEAP_TRUNCATE:
        return HeapChange{.kind = Kind::truncate};
    default:
        return std::nullopt;
    }
}

bool ends_speculation(const HeapChange& change) {
    return change.kind == Kind::confirmation || change.kind == Kind::cancellation;
}

} // namespace

std::optional<HeapChange> HeapChange::of(XLogReaderState* reader) {
    std::optional<HeapChange> change = parse(reader);
    if (!change)
        return std::nullopt;
    if (change->kind == Kind::truncate)
        return body_of<xl_heap_truncate>(reader).dbId == MyDatabaseId ? change : std::nullopt;
    const pg::RelationLocator changed = pg::changed_relation(reader);
    change->relfilenode = changed.key();
    return changed.database == MyDatabaseId ? change : std::nullopt;
}

std::optional<bool> RowRecords::must_buffer(const HeapChange& change, TransactionId xid) const {
    if (ends_speculation(change))
        return speculation_is_buffered_;
    if (xid != chunks_of_)
        return std::nullopt;
    if (chunks_are_buffered_)
        return true;
    // The row itself is judged by its own table. Nothing reads the missing values of an unwanted one.
    const bool is_next_chunk = change.kind == Kind::toast_chunk && change.relfilenode == chunks_relfilenode_;
    return is_next_chunk ? std::optional(false) : std::nullopt;
}

void RowRecords::note(const HeapChange& change, TransactionId xid, bool is_buffered) {
    if (change.kind == Kind::toast_chunk) {
        chunks_of_ = xid;
        chunks_relfilenode_ = change.relfilenode;
        chunks_are_buffered_ = is_buffered;
    } else if (change.ends_row) {
        chunks_of_ = InvalidTransactionId;
    }
    if (change.kind == Kind::speculative_insert || ends_speculation(change))
        speculation_is_buffered_ = is_buffered && !ends_speculation(change);
}

} // namespace outbox
