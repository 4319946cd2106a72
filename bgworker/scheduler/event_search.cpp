#include "bgworker/scheduler/event_search.hpp"

#include <algorithm>
#include <span>

extern "C" {
#include "access/heapam_xlog.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogutils.h"
}

namespace outbox {
namespace {

// Reads local WAL up to what is flushed.
class FlushedWal {
public:
    explicit FlushedWal(XLogRecPtr start) {
        XLogReaderRoutine routine{read_local_xlog_page_no_wait, wal_segment_open, wal_segment_close};
        reader_.reset(
            pg::call([&] { return XLogReaderAllocate(wal_segment_size, nullptr, &routine, &end_); }));
        if (!reader_)
            throw std::bad_alloc();
        XLogBeginRead(reader_.get(), start);
    }

    // nullptr at the end.
    XLogReaderState* next() {
        return pg::call([&]() -> XLogReaderState* {
            char* problem = nullptr;
            if (XLogReadRecord(reader_.get(), &problem) != nullptr)
                return reader_.get();
            if (!end_.end_of_wal)
                ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
                        errmsg("could not read WAL: %s", problem != nullptr ? problem : "no record"));
            return nullptr;
        });
    }

private:
    ReadLocalXLogPageNoWaitPrivate end_{};
    std::unique_ptr<XLogReaderState, decltype(&XLogReaderFree)> reader_{nullptr, XLogReaderFree};
};

} // namespace

EventSearch::Result EventSearch::advance(worker::Clock::time_point deadline) {
    FlushedWal wal(position_);
    while (XLogReaderState* reader = wal.next()) {
        if (is_event(reader))
            writers_.insert(XLogRecGetXid(reader));
        else if (const auto time = time_if_commit_of_writer(reader); time && reader->EndRecPtr > settled_to_)
            return {true, time};
        position_ = reader->EndRecPtr;
        if (worker::Clock::now() >= deadline)
            return {};
    }
    return {true, std::nullopt};
}

bool EventSearch::is_event(XLogReaderState* reader) const {
    using Kind = HeapChange::Kind;
    const std::optional<HeapChange> change = HeapChange::of(reader);
    if (!change)
        return false;
    if (change->kind == Kind::truncate) {
        const auto* truncation = reinterpret_cast<const xl_heap_truncate*>(XLogRecGetData(reader));
        return std::ranges::any_of(std::span<const Oid>(truncation->relids, truncation->nrelids),
                                   [&](Oid table) {
                                       return sources_.contains({Kind::truncate, table});
                                   });
    }
    const Kind kind = change->kind == Kind::confirmation ? Kind::insert : change->kind;
    return sources_.contains({kind, pg::changed_relation(reader).relfilenode});
}

std::optional<TimestampTz> EventSearch::time_if_commit_of_writer(XLogReaderState* reader) {
    const uint8 info = XLogRecGetInfo(reader);
    const uint8 action = info & XLOG_XACT_OPMASK;
    if (writers_.empty() || XLogRecGetRmid(reader) != RM_XACT_ID ||
        (action != XLOG_XACT_COMMIT && action != XLOG_XACT_COMMIT_PREPARED))
        return std::nullopt;
    xl_xact_parsed_commit commit;
    ParseCommitRecord(info, reinterpret_cast<xl_xact_commit*>(XLogRecGetData(reader)), &commit);
    std::size_t writers =
        writers_.erase(action == XLOG_XACT_COMMIT ? XLogRecGetXid(reader) : commit.twophase_xid);
    for (const TransactionId child : std::span(commit.subxacts, commit.nsubxacts))
        writers += writers_.erase(child);
    return writers > 0 ? std::optional(commit.xact_time) : std::nullopt;
}

} // namespace outbox
