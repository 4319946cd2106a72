#include "bgworker/wal/wal_reader.hpp"

#include <algorithm>

#include "pg/compat.hpp"
#include "pg/internals/snapshot_builder.hpp"
#include "pg/settings.hpp"

extern "C" {
#include "access/xact.h"
#include "access/xlogutils.h"
#include "replication/decode.h"
#include "storage/standbydefs.h"
#include "utils/inval.h"
}

namespace outbox {

XLogReaderRoutine blocking_wal_routine() {
    return {read_local_xlog_page, wal_segment_open, wal_segment_close};
}

WalReader::WalReader(Oid registry, WalFilter::Stream& stream) : registry_(registry) {
    // Outside a transaction, creating the context would hide this process's own transactions from
    // everyone's snapshots.
    worker::transaction([&] {
        pg::call([&] {
            MemoryContext outer = MemoryContextSwitchTo(TopMemoryContext);
            XLogReaderRoutine routine = blocking_wal_routine();
            routine.page_read = read_page;
            context_ =
                CreateDecodingContext(InvalidXLogRecPtr, NIL, false, &routine, nullptr, nullptr, nullptr);
            position_ = MyReplicationSlot->data.restart_lsn;
            XLogBeginRead(context_->reader, position_);
            if (pg::settings::skip_foreign_wal)
                filter_.emplace(context_, stream);
            else // The plugin would take an application's logical message for a waypoint.
                context_->callbacks.message_cb = nullptr;
            MemoryContextSwitchTo(outer);
        });
    });
}

void WalReader::extend() {
    pg::call([&] {
        // A fixed goal, so that standbys under steady load do reach it.
        if (!is_waiting_for_standbys())
            awaited_end_ = GetFlushRecPtr(nullptr);
        if (!is_waiting_for_standbys() || !pg::standbys_have(awaited_end_))
            return;
        readable_end_ = awaited_end_;
        reached_end_ = false;
    });
}

std::optional<WalReader::Record> WalReader::next() {
    if (!has_more())
        return std::nullopt;
    const bool has_record = pg::call([&] {
        char* problem = nullptr;
        if (XLogReadRecord(context_->reader, &problem) != nullptr)
            return true;
        if (!reached_end_)
            ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
                    errmsg("could not read WAL at %X/%X: %s", static_cast<uint32>(position_ >> 32),
                           static_cast<uint32>(position_), problem != nullptr ? problem : "no record"));
        // Only part of the record is there yet.
        XLogBeginRead(context_->reader, position_);
        return false;
    });
    return has_record ? std::optional(inspect(context_->reader)) : std::nullopt;
}

void WalReader::decode() {
    pg::call([&] {
        if (!filter_)
            LogicalDecodingProcessRecord(context_, context_->reader);
        else if (TransactionIdIsValid(committed_))
            filter_->commit(committed_, commit_);
        else
            filter_->decode();
    });
    position_ = context_->reader->EndRecPtr;
}

int WalReader::read_page(XLogReaderState* reader, XLogRecPtr page, int needed, XLogRecPtr record,
                         char* buffer) {
    if (page + needed > readable_end_) {
        reached_end_ = true;
        return -1;
    }
    const int available = read_local_xlog_page(reader, page, needed, record, buffer);
    return available < 0 ? available
                         : static_cast<int>(std::min<XLogRecPtr>(available, readable_end_ - page));
}

WalReader::Record WalReader::inspect(XLogReaderState* reader) {
    Record record;
    committed_ = InvalidTransactionId;
    record.end = reader->EndRecPtr;
    const uint8 info = XLogRecGetInfo(reader);
    if (XLogRecGetRmid(reader) == RM_STANDBY_ID && (info & ~XLR_INFO_MASK) == XLOG_RUNNING_XACTS) {
        const auto* running = reinterpret_cast<xl_running_xacts*>(XLogRecGetData(reader));
        if (const std::optional<pg::Boundary> boundary = running_.note_list(*running)) {
            record.boundary = std::make_shared<const std::string>(boundary->text());
            record.oldest_running = boundary->oldest_running();
        }
    }

    const uint8 action = info & XLOG_XACT_OPMASK;
    if (XLogRecGetRmid(reader) != RM_XACT_ID ||
        (action != XLOG_XACT_COMMIT && action != XLOG_XACT_COMMIT_PREPARED))
        return record;
    ParseCommitRecord(info, reinterpret_cast<xl_xact_commit*>(XLogRecGetData(reader)), &commit_);
    record.commit_time = commit_.xact_time;
    committed_ = action == XLOG_XACT_COMMIT ? XLogRecGetXid(reader) : commit_.twophase_xid;
    running_.note_commit(committed_, commit_);
    if (commit_.nmsgs > 0)
        pg::call([&] { pg::snapshot_builder::note_early_catalog_change(context_, committed_, commit_); });
    for (int i = 0; i < commit_.nmsgs; ++i) {
        const SharedInvalidationMessage& message = commit_.msgs[i];
        if (message.id == SHAREDINVALRELCACHE_ID && message.rc.dbId == MyDatabaseId &&
            message.rc.relId == registry_)
            record.reconfigured_by = committed_;
    }
    return record;
}

} // namespace outbox
