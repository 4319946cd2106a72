#include "bgworker/wal/wal_filter.hpp"

#include <algorithm>

#include "common/limits.hpp"
#include "decoder/plugin.hpp"
#include "pg/internals/historic_snapshot.hpp"
#include "pg/internals/reorder_buffer.hpp"
#include "pg/internals/snapshot_builder.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif

extern "C" {
#include "access/xlogutils.h"
#include "replication/decode.h"
#include "storage/standbydefs.h"
}

namespace outbox {
namespace {

namespace reorder_buffer = pg::reorder_buffer;
using pg::snapshot_builder::can_read_catalogs;

// A waypoint follows every 64 small rows, or 64 kB of large ones.
constexpr std::uint64_t weight_of_row = 1024;
constexpr std::uint64_t weight_per_waypoint = 64 * weight_of_row;
constexpr std::uint64_t records_per_touch = 4096;

int heap_action(XLogReaderState* reader) {
    return XLogRecGetInfo(reader) & XLOG_HEAP_OPMASK;
}

bool is_new_cid(XLogReaderState* reader) {
    return XLogRecGetRmid(reader) == RM_HEAP2_ID && heap_action(reader) == XLOG_HEAP2_NEW_CID;
}

// Whether the server must know which subtransaction wrote the record. Historic snapshots list those that
// have changed catalogs, and another extension's resource manager may decode anything.
bool needs_own_xid(XLogReaderState* reader) {
    const RmgrId manager = XLogRecGetRmid(reader);
    if (manager == RM_XACT_ID)
        return (XLogRecGetInfo(reader) & XLOG_XACT_OPMASK) == XLOG_XACT_INVALIDATIONS;
    return is_new_cid(reader) || (manager == RM_HEAP_ID && heap_action(reader) == XLOG_HEAP_INPLACE) ||
           RmgrIdIsCustom(manager);
}

void read_again(XLogReaderState* reader) {
    const XLogRecPtr lsn = reader->EndRecPtr;
    char* problem = nullptr;
    if (XLogReadRecord(reader, &problem) == nullptr)
        ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
                errmsg("could not read WAL at %X/%X again: %s", static_cast<uint32>(lsn >> 32),
                       static_cast<uint32>(lsn), problem != nullptr ? problem : "no record"));
}

} // namespace

WalFilter::WalFilter(LogicalDecodingContext* context, Stream& stream) : context_(context), stream_(stream) {
    XLogReaderRoutine routine{read_local_xlog_page, wal_segment_open, wal_segment_close};
    second_reader_ = XLogReaderAllocate(wal_segment_size, nullptr, &routine, nullptr);
    if (second_reader_ == nullptr)
        throw std::bad_alloc();
}

void WalFilter::decode() {
    XLogReaderState* reader = context_->reader;
    const TransactionId xid = XLogRecGetXid(reader);
    const TransactionId top =
        TransactionIdIsValid(xid) ? subtransactions_.top_of(xid, XLogRecGetTopXid(reader)) : xid;
    const std::optional<HeapChange> change =
        TransactionIdIsValid(xid) ? HeapChange::of(reader) : std::nullopt;
    if (change)
        decode_change(*change, top);
    else
        decode_other(top);
}

void WalFilter::decode_other(TransactionId top) {
    XLogReaderState* reader = context_->reader;
    const RmgrId manager = XLogRecGetRmid(reader);
    const uint8 info = XLogRecGetInfo(reader);
    const int xact_action = manager == RM_XACT_ID ? info & XLOG_XACT_OPMASK : -1;

    if (xact_action == XLOG_XACT_ABORT || xact_action == XLOG_XACT_ABORT_PREPARED) {
        xl_xact_parsed_abort abort;
        ParseAbortRecord(info, reinterpret_cast<xl_xact_abort*>(XLogRecGetData(reader)), &abort);
        const TransactionId xid = xact_action == XLOG_XACT_ABORT ? XLogRecGetXid(reader) : abort.twophase_xid;
        LogicalDecodingProcessRecord(context_, reader);
        return forget(xid);
    }
    if (manager == RM_STANDBY_ID && (info & ~XLR_INFO_MASK) == XLOG_RUNNING_XACTS) {
        // A crash ends transactions without a record.
        const auto oldest = reinterpret_cast<xl_running_xacts*>(XLogRecGetData(reader))->oldestRunningXid;
        std::erase_if(transactions_,
                      [&](const auto& each) { return TransactionIdPrecedes(each.first, oldest); });
        subtransactions_.forget_before(oldest);
    }
    if (is_new_cid(reader)) {
        const auto& row = *reinterpret_cast<xl_heap_new_cid*>(XLogRecGetData(reader));
        Transaction& transaction = transactions_[top];
        for (const CommandId command : {row.cmin, row.cmax})
            if (command != InvalidCommandId)
                transaction.command = std::max(transaction.command, command + 1);
        transaction.last_catalog = pg::changed_catalog(row).key();
    }

    if (XLogRecGetXid(reader) != top) {
        // Only a subtransaction's first record names its top level, so a restart must read that one again.
        // The entry holds back the slot's restart point.
        reorder_buffer::note_transaction(context_, top);
        if (needs_own_xid(reader))
            reorder_buffer::assign_to(context_, top);
        else
            reorder_buffer::attribute_to(context_, top);
    }
    // A logical message is no event, and the plugin would take it for a waypoint.
    if (manager == RM_LOGICALMSG_ID)
        reorder_buffer::note_transaction(context_, top);
    else
        LogicalDecodingProcessRecord(context_, reader);
}

void WalFilter::decode_change(const HeapChange& change, TransactionId top) {
    XLogReaderState* reader = context_->reader;
    const TransactionId xid = XLogRecGetXid(reader);
    Transaction& transaction = transactions_[top];
    if (!reorder_buffer::prepare_for_change(context_, top))
        return;

    std::optional<bool> is_buffered = transaction.rows.must_buffer(change, xid);
    // The end of a speculative insert is deferred if the insert was.
    if (!transaction.deferred.is_empty() && is_buffered != true)
        is_buffered.reset();
    if (!is_buffered.has_value())
        is_buffered = is_wanted_now(transaction, change, xid == top);
    transaction.rows.note(change, xid, is_buffered == true);
    if (!is_buffered.has_value())
        transaction.deferred.add(reader->ReadRecPtr, change.relfilenode, transaction.command);
    else if (*is_buffered)
        buffer(transaction, change, 0);
}

// Nothing if only the commit can tell.
std::optional<bool> WalFilter::is_wanted_now(const Transaction& transaction, const HeapChange& change,
                                             bool is_top) {
    // DDL deletes rows of system catalogs, and nothing else in the record says so.
    if (change.kind == HeapChange::Kind::remove && !change.has_old_row &&
        change.relfilenode == transaction.last_catalog)
        return false;
    if (!transaction.deferred.is_empty() || transaction.command != FirstCommandId ||
        change.kind == HeapChange::Kind::truncate || !can_read_catalogs(context_))
        return std::nullopt;
    const ChangedTable& table = committed_tables_.find(context_, change.relfilenode);
    if (table.kind == ChangedTable::Kind::other)
        return false;
    // The stream may yet gain the outbox, and the transaction may yet have events that rank after this one.
    return is_top && table.kind == ChangedTable::Kind::outbox && is_wanted(table) ? std::optional(true)
                                                                                  : std::nullopt;
}

bool WalFilter::is_wanted(const ChangedTable& table) const {
    return table.kind == ChangedTable::Kind::outbox ? stream_.carries(table.outbox)
                                                    : table.kind == ChangedTable::Kind::unknown;
}

void WalFilter::buffer(Transaction& transaction, const HeapChange& change, std::uint64_t skipped_ordinals) {
    XLogReaderState* reader = context_->reader;
    const auto add_waypoint = [&](Waypoint waypoint) {
        reorder_buffer::queue_message(context_, {reinterpret_cast<const char*>(&waypoint), sizeof waypoint});
        transaction.weight = 0;
    };
    if (skipped_ordinals > 0)
        add_waypoint({skipped_ordinals});
    LogicalDecodingProcessRecord(context_, reader);
    transaction.weight += std::max<std::uint64_t>(change.rows * weight_of_row, XLogRecGetTotalLen(reader));
    if (transaction.weight >= weight_per_waypoint && change.kind != HeapChange::Kind::toast_chunk)
        add_waypoint({});
    most_buffered_ = std::max(most_buffered_, reorder_buffer::size(context_));
}

void WalFilter::commit(TransactionId xid, const xl_xact_parsed_commit& commit) {
    const auto found = transactions_.find(xid);
    // A transaction that began before the slot's restart point, and so may be incomplete here, also ends
    // before the slot's position.
    if (found != transactions_.end() && !found->second.deferred.is_empty() && can_read_catalogs(context_)) {
        const std::span children(commit.subxacts, commit.nsubxacts);
        if (find_tables(found->second.deferred, xid, children))
            buffer_deferred(found->second, xid, children);
    }
    const bool changes_catalogs = commit.dbId == MyDatabaseId &&
                                  (commit.nmsgs > 0 || reorder_buffer::has_catalog_changes(context_, xid));
    LogicalDecodingProcessRecord(context_, context_->reader);
    if (changes_catalogs)
        committed_tables_.forget();
    forget(xid);
}

// No other transaction can have changed these tables between the change and the commit: whatever makes or
// unmakes an outbox, a partition or a relfilenode waits for the table's writers.
bool WalFilter::find_tables(DeferredChanges& deferred, TransactionId top,
                            std::span<const TransactionId> children) {
    std::optional<pg::TransactionCatalogs> own_catalogs;
    bool any_wanted = false;
    bool any_outbox = false;
    for (DeferredChanges::Stage& stage : deferred.stages()) {
        if (stage.command != FirstCommandId) {
            if (!own_catalogs)
                own_catalogs.emplace(context_, top, stage.first, children);
            own_catalogs->read(stage.command, [&] {
                for (auto& [relfilenode, table] : stage.tables)
                    table = find_changed_table(relfilenode);
            });
            stream_.keep_in_touch();
        }
        for (auto& [relfilenode, table] : stage.tables) {
            if (stage.command == FirstCommandId)
                table = committed_tables_.find(context_, relfilenode);
            any_wanted |= is_wanted(table);
            any_outbox |= table.kind == ChangedTable::Kind::outbox;
        }
    }
    if (any_outbox)
        stream_.note_commit(top);
    return any_wanted;
}

void WalFilter::buffer_deferred(Transaction& transaction, TransactionId top,
                                std::span<const TransactionId> children) {
    XLogReaderState* reader = second_reader_;
    const DeferredChanges& deferred = transaction.deferred;
    const reorder_buffer::LateChanges late(context_, reader, top, deferred.spans().front().first);

    RowRecords rows;
    std::uint64_t skipped_ordinals = 0;
    std::uint64_t records = 0;
    for (const DeferredChanges::Span& span : deferred.spans()) {
        XLogBeginRead(reader, span.first);
        do {
            if (++records % records_per_touch == 0)
                stream_.keep_in_touch();
            read_again(reader);
            const TransactionId xid = XLogRecGetXid(reader);
            const std::optional<HeapChange> change = HeapChange::of(reader);
            // A commit lists its subtransactions in the order of their ids.
            if (!change || (xid != top && !std::ranges::binary_search(children, xid, TransactionIdPrecedes)))
                continue;
            const ChangedTable* table = deferred.table_of(reader->ReadRecPtr, change->relfilenode);
            if (table == nullptr)
                continue;
            const bool is_buffered = rows.must_buffer(*change, xid).value_or(is_wanted(*table));
            rows.note(*change, xid, is_buffered);
            if (is_buffered) {
                reorder_buffer::attribute_to(context_, late.xid());
                buffer(transaction, *change, std::exchange(skipped_ordinals, 0));
            } else {
                skipped_ordinals += table->ordinals_of(*change);
            }
        } while (reader->ReadRecPtr < span.last);
    }
    late.finish();
}

void WalFilter::forget(TransactionId top) {
    transactions_.erase(top);
    subtransactions_.forget(top);
    return_memory();
}

// The reorder buffer frees a large transaction in small blocks, which the C library would keep.
void WalFilter::return_memory() {
    if (most_buffered_ < reorder_buffer::size(context_) + 8 * limits::mebibyte)
        return;
    most_buffered_ = reorder_buffer::size(context_);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

} // namespace outbox
