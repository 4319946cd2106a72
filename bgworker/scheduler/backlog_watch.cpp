#include "bgworker/scheduler/backlog_watch.hpp"

#include <algorithm>
#include <ctime>
#include <utility>

#include "pg/query.hpp"
#include "pg/time.hpp"

extern "C" {
#include "access/xlog.h"
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

using worker::Clock;
using worker::Milliseconds;

// The scheduler has other work, so it reads for this long and then rests for as long.
constexpr Milliseconds turn{50};
constexpr Milliseconds look_interval{500};
// Each look reads all of the stream's tables again. For all streams together, that takes at most this share
// of the time.
constexpr int rest_per_look = 300;

std::set<EventSearch::Source> read_sources(const std::string& slot_name) {
    using Kind = HeapChange::Kind;
    static const std::map<std::string, Kind> kinds = {{"insert", Kind::insert},
                                                      {"update", Kind::update},
                                                      {"delete", Kind::remove},
                                                      {"truncate", Kind::truncate}};
    std::set<EventSearch::Source> sources;
    for (const pg::Row& row :
         pg::query("SELECT * FROM outbox._event_sources WHERE slot_name = $1", {slot_name}))
        sources.emplace(kinds.at(row["operation"].text()), static_cast<Oid>(row["target"].number()));
    return sources;
}

// What the stream's last relay left. Nothing while that relay has yet to exit.
std::optional<TimestampTz> read_behind_since(const std::string& slot_name) {
    const pg::shared::Locked shared;
    const pg::shared::Stream* stream = shared->find_stream(slot_name);
    if (stream == nullptr || stream->activity.relay.pid != 0)
        return std::nullopt;
    return stream->activity.behind_since;
}

void publish_behind_since(const std::string& slot_name, TimestampTz since) {
    const pg::shared::Locked shared;
    if (pg::shared::Stream* stream = shared->find_stream(slot_name))
        stream->activity.behind_since = since;
}

void store_backlog(const std::string& slot_name, TimestampTz since) {
    pg::query("INSERT INTO outbox._backlogs SELECT stream, to_timestamp($2::numeric / 1000000) "
              "FROM outbox._stream_states WHERE slot_name = $1 FOR KEY SHARE ON CONFLICT DO NOTHING",
              {slot_name, pg::to_unix_time(since)});
}

} // namespace

Milliseconds BacklogWatch::step(const std::vector<Assignment>& assignments) {
    std::set<std::string> watched;
    for (const Assignment& assignment : assignments)
        if (!assignment.runnable && !assignment.needs_repair)
            watched.insert(assignment.slot_name);
    std::erase_if(streams_, [&](const auto& entry) { return !watched.contains(entry.first); });

    bool is_up_to_date = true;
    for (const std::string& slot_name : watched)
        is_up_to_date &= streams_.try_emplace(slot_name, slot_name).first->second.look(watched.size());
    return is_up_to_date ? Milliseconds::max() : turn;
}

bool BacklogWatch::Stream::look(std::size_t watched_streams) {
    if (has_backlog_ || Clock::now() < next_look_)
        return true;
    const XLogRecPtr flushed = pg::call([] { return GetFlushRecPtr(nullptr); });
    const std::optional<TimestampTz> last_known = read_behind_since(slot_name_);
    if (flushed == searched_to_ || !last_known)
        return true;

    std::optional<TimestampTz> since;
    bool is_finished = true;
    Clock::duration cost{0};
    const bool is_committed = worker::try_transaction([&] {
        const std::clock_t start = std::clock();
        since = prepare_search(*last_known);
        cost = std::chrono::microseconds((std::clock() - start) * 1'000'000 / CLOCKS_PER_SEC);
        if (!since && search_) {
            const EventSearch::Result result = search_->advance(Clock::now() + turn);
            is_finished = result.is_finished;
            since = result.commit_time;
        }
        if (since)
            store_backlog(slot_name_, *since);
    });
    if (!is_committed) {
        // It may have passed the commit whose time could not be stored.
        if (since)
            search_.reset();
        return true;
    }
    if (!is_finished)
        return false;

    publish_behind_since(slot_name_, since.value_or(pg::shared::nothing_waits));
    has_backlog_ = since.has_value();
    searched_to_ = flushed;
    // The lesser of two, since a look that has to fill the caches says little of the next.
    const Clock::duration usual_cost = std::min(cost, std::exchange(last_cost_, cost));
    const Clock::duration rest = usual_cost * rest_per_look * static_cast<int>(watched_streams);
    next_look_ = Clock::now() + std::max<Clock::duration>(look_interval, rest);
    return true;
}

// Returns the start of the backlog if that is known without the WAL.
std::optional<TimestampTz> BacklogWatch::Stream::prepare_search(TimestampTz last_known) {
    const std::vector<pg::Row> places =
        pg::query("SELECT (extract(epoch FROM since) * 1000000)::bigint AS since, owes_rows, "
                  "restart_lsn - '0/0' AS restart_lsn, settled_to - '0/0' AS settled_to "
                  "FROM outbox._backlog_places WHERE slot_name = $1",
                  {slot_name_});
    if (places.empty())
        return std::nullopt;
    const pg::Row& place = places.front();
    if (!place["since"].is_null())
        return pg::from_unix_time(static_cast<std::int64_t>(place["since"].number()));
    // A row does not tell when it was committed.
    if (place["owes_rows"].flag())
        return last_known != 0 ? std::min(last_known, GetCurrentTimestamp()) : GetCurrentTimestamp();
    if (place["restart_lsn"].is_null()) {
        search_.reset();
        return std::nullopt;
    }

    // A table that has joined may have been written by the same transaction, in WAL that was passed over.
    std::set<EventSearch::Source> sources = read_sources(slot_name_);
    if (search_ && std::ranges::includes(search_->sources(), sources))
        return std::nullopt;
    if (search_)
        sources.insert(search_->sources().begin(), search_->sources().end());
    search_.emplace(place["restart_lsn"].number(), place["settled_to"].number(), std::move(sources));
    return std::nullopt;
}

} // namespace outbox
