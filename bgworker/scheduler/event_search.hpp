#pragma once

#include <set>
#include <unordered_set>

#include "bgworker/wal/heap_change.hpp"
#include "bgworker/worker.hpp"

namespace outbox {

// Looks through the WAL for the first commit that has an event for a stream. It decodes no row, and so needs
// neither the slot nor a snapshot, but knows nothing of event types and filters.
class EventSearch {
public:
    // A kind of change, with the table's OID for a TRUNCATE, and else its relfilenode.
    using Source = std::pair<HeapChange::Kind, Oid>;

    // Reads from `start`, and passes over commits that end at or before `settled_to`.
    EventSearch(XLogRecPtr start, XLogRecPtr settled_to, std::set<Source> sources)
        : position_(start), settled_to_(settled_to), sources_(std::move(sources)) {}

    const std::set<Source>& sources() const { return sources_; }

    struct Result {
        bool is_finished = false;
        std::optional<TimestampTz> commit_time;
    };
    // Goes on until it finds such a commit, has read all that is flushed, or the deadline passes.
    Result advance(worker::Clock::time_point deadline);

private:
    bool is_event(XLogReaderState* reader) const;
    std::optional<TimestampTz> time_if_commit_of_writer(XLogReaderState* reader);

    XLogRecPtr position_;
    XLogRecPtr settled_to_;
    std::set<Source> sources_;
    std::unordered_set<TransactionId> writers_; // of events, subtransactions included
};

} // namespace outbox
