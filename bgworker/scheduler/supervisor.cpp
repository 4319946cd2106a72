#include "bgworker/scheduler/supervisor.hpp"

#include <algorithm>

#include "common/spelling.hpp"
#include "pg/report.hpp"
#include "pg/settings.hpp"

extern "C" {
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

using pg::shared::Locked;

enum class Need { nothing, first_start, restart_after_failure };

// Brings the stream's shared entry up to date, and stops a relay whose settings are old.
Need inspect(const Assignment& assignment) {
    const Locked shared;
    pg::shared::Stream* stream = shared->find_stream(assignment.slot_name);
    if (stream == nullptr) {
        stream = shared->add_stream(assignment.slot_name);
        if (stream == nullptr)
            return Need::nothing;
        stream->activity.counters = assignment.counters;
    }
    pg::shared::Activity& activity = stream->activity;
    activity.owner = assignment.owner;
    // A worker that repairs the slot has no settings, and so no revision.
    const bool is_outdated =
        activity.revision != 0 && (activity.revision < assignment.revision || assignment.needs_repair);
    const bool needs_worker =
        assignment.needs_repair || (assignment.runnable && !assignment.is_giving_up_slot);
    if (!needs_worker || is_outdated)
        activity.relay.terminate();
    if (!needs_worker || activity.relay.pid != 0)
        return Need::nothing;
    if (activity.behind_since == 0 || activity.behind_since == pg::shared::nothing_waits)
        activity.behind_since = GetCurrentTimestamp();
    return activity.ended_in_order ? Need::first_start : Need::restart_after_failure;
}

void report_no_worker(const Assignment& assignment) {
    constexpr std::string_view problem = "no background worker is free: raise max_worker_processes";
    {
        const Locked shared;
        auto& failure = shared->find_stream(assignment.slot_name)->activity.failure;
        if (failure.view() == problem)
            return;
        failure.assign(problem);
    }
    pg::report(WARNING,
               "pg_outbox stream " + in_quotes(assignment.stream) + " cannot start: " + std::string(problem));
}

} // namespace

void Supervisor::supervise(const std::vector<Assignment>& assignments) {
    const char* obstacle = assignments.empty() ? nullptr : pg::delivery_obstacle();
    if (std::exchange(logged_obstacle_, obstacle) != obstacle && obstacle != nullptr)
        pg::report(WARNING, "pg_outbox streams of database " + std::to_string(MyDatabaseId) +
                                " cannot run: " + obstacle);

    retire_others(assignments);
    next_start_ = worker::Milliseconds::max();
    for (const Assignment& assignment : assignments)
        supervise(assignment, relays_[assignment.slot_name]);
    Locked()->find_database(MyDatabaseId)->awaited_since = 0;
}

void Supervisor::retire_others(const std::vector<Assignment>& assignments) {
    const auto is_assigned = [&](std::string_view slot_name) {
        return std::any_of(assignments.begin(), assignments.end(),
                           [&](const Assignment& assignment) { return assignment.slot_name == slot_name; });
    };
    std::erase_if(relays_, [&](const auto& relay) { return !is_assigned(relay.first); });

    has_stragglers_ = false;
    const Locked shared;
    for (pg::shared::Stream& stream : shared->streams) {
        if (stream.database != MyDatabaseId || is_assigned(stream.activity.slot_name.view()))
            continue;
        if (stream.activity.relay.pid == 0) {
            pg::shared::State::remove_stream(stream);
        } else {
            stream.activity.relay.terminate();
            has_stragglers_ = true;
        }
    }
}

void Supervisor::supervise(const Assignment& assignment, Relay& relay) {
    const Need need = inspect(assignment);
    if (need == Need::nothing || relay.process.is_running())
        return;
    if (std::exchange(relay.revision, assignment.revision) != assignment.revision)
        relay.backoff.reset();
    if (std::exchange(relay.repairs, assignment.needs_repair) != assignment.needs_repair)
        relay.backoff.reset();
    if (!relay.backoff.is_over()) {
        next_start_ = std::min(next_start_, relay.backoff.remaining());
        return;
    }
    // The shortest delay applies even without a failure, so that nothing can make this a tight loop.
    if (need == Need::first_start)
        relay.backoff.reset();
    relay.backoff.fail();

    BackgroundWorker description =
        worker::describe(assignment.needs_repair ? "outbox_slot_repair_main" : "outbox_relay_main",
                         "pg_outbox relay", "pg_outbox relay " + assignment.stream);
    strlcpy(description.bgw_extra, assignment.slot_name.c_str(), sizeof description.bgw_extra);
    if (!relay.process.start(description, MyDatabaseId))
        report_no_worker(assignment);
}

} // namespace outbox
