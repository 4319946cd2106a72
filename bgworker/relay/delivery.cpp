#include "bgworker/relay/delivery.hpp"

#include <algorithm>

#include "common/spelling.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/query.hpp"
#include "pg/report.hpp"
#include "pg/time.hpp"

extern "C" {
#include "access/xlog.h"
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

using pg::shared::RelayState;
using worker::Clock;
using worker::Milliseconds;

constexpr std::chrono::seconds bad_event_log_interval{10};
// A second more than the Kafka sink takes, which can say more about the cause.
constexpr int longest_silence_ms = 5000;

bool is_first_sending(Origin origin) {
    return origin == Origin::wal || origin == Origin::table;
}

// Empty unless the sink has kept a request for long. Its timeout may be far off.
std::string describe_silence(TimestampTz since, TimestampTz now) {
    if (since == 0 || !TimestampDifferenceExceeds(since, now, longest_silence_ms))
        return {};
    return "the sink has not answered since " + pg::utc_text(since);
}

} // namespace

Delivery::Delivery(const StreamConfig& config, RelayStatus status, std::function<void()> on_progress)
    : config_(config), status_(status), on_progress_(std::move(on_progress)), encoder_(config),
      courier_(config, *this), spool_(config.slot_name), skip_id_(config.skip_id) {
    status_.update([&](const pg::shared::Activity& activity) {
        counters_ = activity.counters;
        reading_from = activity.behind_since;
    });
}

void Delivery::start() {
    worker::transaction([&] {
        config_.stop_if_outdated();
        pg::query("DELETE FROM outbox._backlogs WHERE stream = outbox._stream_of($1)", {config_.slot_name});
        last_skipped_.load();
        last_set_aside_.load();
    });
}

std::optional<std::uint64_t> Delivery::push(const StoredEvent& event, const Route& route) {
    if (is_exchange_due_)
        exchange();
    if (is_first_sending(route.origin) && !encoder_.carries(event))
        return 0;
    if (route.origin != Origin::forward && skip_id_ == event.id) {
        set_aside(event, route.origin, config_.skip_reason, {});
        skip_id_.reset();
        return settle_unsent(event, route);
    }
    // The option may have been removed since the letter was stored.
    if (route.origin == Origin::forward && !config_.policy_of(event.outbox).dead_letter_topic)
        return 0;
    if (window().is_full() && !wait_until([&] { return !window().is_full(); }, route.deadline))
        return std::nullopt;

    std::string cause;
    try {
        const pg::Scratch scratch(memory_);
        return send(event, route);
    } catch (const BadEvent& problem) {
        cause = pg::printable(problem.what());
    }
    return refuse(event, route, cause);
}

std::optional<std::uint64_t> Delivery::send(const StoredEvent& stored, const Route& route) {
    const Event& event = encoder_.check(stored);
    const bool is_forward = route.origin == Origin::forward;
    const TablePolicy& policy = config_.policy_of(stored.outbox);
    if (!is_forward && !encoder_.passes_filter(event, policy)) {
        ++counters_.filtered;
        // Counting it again after a restart is better than a window full of split gaps.
        return window().ends_in_gap() ? 0 : settle_unsent(stored, route);
    }
    const std::string_view topic =
        is_forward ? encoder_.dead_letter_topic_of(event, policy.dead_letter_topic.value_or(""))
                   : encoder_.topic_of(event);
    if (encoder_.format().needs_description() && !courier_.is_described(topic) &&
        !wait_until([&] { return courier_.is_described(topic); }, route.deadline))
        return std::nullopt;

    Message* message = nullptr;
    try {
        message = &encoder_.encode(event, topic);
    } catch (const BadEvent&) {
        if (encoder_.format().needs_description() && !confirm_description(topic, route.deadline))
            return std::nullopt;
        throw;
    }
    if (failing_.is_closed(*message)) {
        if (route.origin == Origin::wal) {
            courier_.window().push_gap(stored.position, reading_from);
            failing_.note_gap();
            truncates_.note_gap(stored.outbox, event.op, window());
            return window().next_number() - 1;
        }
        if (!wait_until([&] { return !failing_.is_closed(*message); }, route.deadline))
            return std::nullopt;
    }
    if (!is_forward && !await_turn(stored.outbox, event.op, route.deadline))
        return std::nullopt;

    hand_over(stored, *message, route, false);
    if (!is_forward)
        truncates_.note_message(stored.outbox, event.op, message->number);
    // Nothing waits between the two, so a restart cannot part them.
    if (encoder_.format().tombstones_on_delete && event.op == Op::remove && message->key && message->body &&
        !is_forward) {
        message->body.reset();
        hand_over(stored, *message, route, true);
    }
    return message->number;
}

bool Delivery::await_turn(Oid outbox, Op op, Clock::time_point deadline) {
    for (const std::uint64_t number : truncates_.predecessors(outbox, op, window())) {
        const auto has_passed = [&] { return window().unanswered(number) == nullptr; };
        if (!has_passed() && !wait_until(has_passed, deadline))
            return false;
    }
    return true;
}

// An event that does not fit its topic is bad only if the topic is still as described; if not, the relay
// restarts. An answer serves for a second, for the events that had committed when it was asked for.
bool Delivery::confirm_description(std::string_view topic, Clock::time_point deadline) {
    TimestampTz& asked_at = confirmed_at_[std::string(topic)];
    const TimestampTz now = GetCurrentTimestamp();
    if (asked_at < reading_from || TimestampDifferenceExceeds(asked_at, now, 1000)) {
        asked_at = now;
        courier_.doubt_description(topic);
    }
    return wait_until([&] { return courier_.is_described(topic); }, deadline);
}

void Delivery::hand_over(const StoredEvent& stored, Message& message, const Route& route, bool is_tombstone) {
    const Origin origin = route.origin;
    const OnError on_error = on_error_of(stored.outbox, origin);
    message.number = window().next_number();
    message.hold_if_rejected = on_error == OnError::retry;
    message.is_dead_letter = origin == Origin::forward;
    message.is_resent = origin == Origin::redrive || route.is_replay;
    // Either may be what the broker refused.
    if (message.is_dead_letter) {
        message.partition.reset();
        message.timestamp.reset();
    }

    scratch_.clear();
    frames::write(scratch_, message);
    const std::size_t frame_size = scratch_.size();
    if (on_error == OnError::dead_letter)
        write(scratch_, stored);
    Window& window = courier_.window();
    Window::Entry entry{.origin = origin,
                        .position = stored.position,
                        .commit_time = reading_from,
                        .frame = window.copy(scratch_.view().substr(0, frame_size)),
                        .event = window.copy(scratch_.view().substr(frame_size)),
                        .is_tombstone = is_tombstone,
                        .type_hash = hash_of_type(stored.type),
                        .outbox = stored.outbox};
    // An exchange can be interrupted, so it waits until the caller has noted this number.
    is_exchange_due_ |= courier_.send(std::move(entry));
}

std::optional<std::uint64_t> Delivery::refuse(const StoredEvent& event, const Route& route,
                                              const std::string& cause) {
    const OnError action = on_error_of(event.outbox, route.origin);
    note_bad_event(action, route.origin, window().next_number(), hash_of_type(event.type), cause);
    switch (action) {
    case OnError::dead_letter:
        set_aside(event, route.origin, cause, {});
        return settle_unsent(event, route);
    case OnError::skip:
        if (route.origin == Origin::forward)
            refused_forwards_.insert(0);
        else
            note_skipped(event.id, cause);
        return settle_unsent(event, route);
    case OnError::retry:
        break;
    }
    // Trying again cannot help. Only new settings or skip_event() can, and both restart the relay.
    blockages_[window().next_number()] = {std::string(event.id), cause};
    wait_until([] { return false; }, route.deadline);
    return std::nullopt;
}

// Keeps the next relay from handling the event again. Returns the result of push() for it.
std::uint64_t Delivery::settle_unsent(const StoredEvent& event, const Route& route) {
    if (route.origin == Origin::wal)
        courier_.window().push_settled(event.position);
    return 0;
}

OnError Delivery::on_error_of(Oid outbox, Origin origin) const {
    if (is_first_sending(origin))
        return config_.policy_of(outbox).on_error;
    // A dead letter that fails again stays one.
    return origin == Origin::redrive ? OnError::dead_letter : OnError::skip;
}

void Delivery::set_aside(const StoredEvent& event, Origin origin, std::string_view cause,
                         std::string_view detail) {
    const bool has_topic = config_.policy_of(event.outbox).dead_letter_topic.has_value();
    spool_.add({event, cause, detail, has_topic && is_first_sending(origin), is_first_sending(origin)});
}

void Delivery::note_skipped(std::string_view id, std::string_view cause) {
    ++counters_.skipped;
    log_bad_events("skipped event " + in_quotes(id), cause);
}

void Delivery::note_bad_event(OnError action, Origin origin, std::uint64_t number, std::uint32_t type_hash,
                              std::string_view cause) {
    if (action != OnError::retry && is_first_sending(origin))
        (action == OnError::skip ? last_skipped_ : last_set_aside_).note(number, type_hash, cause);
}

void Delivery::log_bad_events(const std::string& action, std::string_view cause) {
    if (Clock::now() < next_bad_event_log_)
        return;
    next_bad_event_log_ = Clock::now() + bad_event_log_interval;
    pg::report(WARNING,
               "pg_outbox stream " + in_quotes(config_.name) + " " + action + ": " + std::string(cause));
}

void Delivery::on_delivered(std::uint64_t number, const Window::Entry& entry) {
    if (entry.origin != Origin::forward && !entry.is_tombstone) {
        ++counters_.delivered;
        last_skipped_.note_delivery(number, entry.type_hash);
        last_set_aside_.note_delivery(number, entry.type_hash);
    }
    if (!blockages_.empty())
        blockages_.erase(number);
    note_answer(entry);
}

void Delivery::note_answer(const Window::Entry& entry) {
    if (!named_id_.empty() && pg::printable(message_of(entry).id) == named_id_)
        passed_id_ = std::exchange(named_id_, {});
    failing_.note_answer(entry);
}

void Delivery::on_failing(const frames::Failing& failing, const Window::Entry& entry) {
    FailingEvents::Failure failure{std::nullopt, pg::printable(failing.cause), Clock::now()};
    if (entry.origin != Origin::forward)
        failure.event_id = pg::printable(message_of(entry).id);
    failing_.note_failure(entry, std::move(failure), failing.is_topic_wide);
}

bool Delivery::on_rejected(const frames::Rejected& rejected, const Window::Entry& entry) {
    const Message message = message_of(entry);
    const std::string cause = pg::printable(rejected.cause);
    if (message.hold_if_rejected) {
        blockages_[rejected.number] = {pg::printable(message.id), cause};
        return false;
    }
    note_answer(entry);
    note_bad_event(entry.event.empty() ? OnError::skip : OnError::dead_letter, entry.origin, rejected.number,
                   entry.type_hash, cause);
    if (entry.origin == Origin::forward) {
        refused_forwards_.insert(rejected.number);
    } else if (entry.event.empty()) {
        note_skipped(pg::printable(message.id), cause);
    } else {
        StoredEvent event;
        RowChange change;
        fields::Reader in(entry.event);
        read(in, event, change);
        set_aside(event, entry.origin, cause, pg::printable(rejected.detail));
    }
    return true;
}

void Delivery::on_described(const frames::Description& description) {
    encoder_.format().describe(description.topic, description.properties);
}

void Delivery::exchange() {
    is_exchange_due_ = false;
    courier_.exchange();
    if (courier_.is_outdated() || failing_.is_restart_due())
        throw worker::Stop();
    failing_.make_room(courier_.window(), Clock::now());
    publish_status();
    on_progress_();
}

void Delivery::wait(Milliseconds timeout) {
    courier_.wait(timeout);
    exchange();
}

bool Delivery::wait_until(const std::function<bool()>& condition, Clock::time_point deadline) {
    for (exchange(); !condition(); wait(Milliseconds(250)))
        if (Clock::now() >= deadline)
            return false;
    return true;
}

void Delivery::await(const std::function<bool()>& condition) {
    wait_until([&] {
        store_dead_letters();
        return condition();
    });
}

void Delivery::store_dead_letters() {
    for (LastBadEvent* last : {&last_skipped_, &last_set_aside_})
        if (last->is_due())
            last->store();
    while (!spool_.is_empty()) {
        const DeadLetterSpool::Stored stored = spool_.store();
        dead_letters_lsn_ = XactLastCommitEnd;
        has_dead_letters_to_forward |= stored.any_to_forward;
        counters_.dead_lettered += stored.new_letters;
        publish_status();
        log_bad_events("dead-lettered " + std::to_string(stored.count) +
                           (stored.count == 1 ? " event" : " events"),
                       stored.last_cause);
    }
}

void Delivery::finish() {
    courier_.dismiss();
    // skip_event() came too late for its event, and must not hit a replay of it.
    if (passed_id_)
        worker::transaction([&] {
            if (OidIsValid(pg::find_registry()))
                pg::query("UPDATE outbox._stream_states SET skip_id = NULL, skip_reason = NULL "
                          "WHERE slot_name = $1 AND skip_id = $2",
                          {config_.slot_name, *passed_id_});
        });
    store_dead_letters();
    last_skipped_.store();
    last_set_aside_.store();
    status_.update([&](pg::shared::Activity& activity) { activity.counters = counters_; });
}

void Delivery::publish_status() {
    const Blockage* blockage = blockages_.empty() ? nullptr : &blockages_.begin()->second;
    const std::string& outage = courier_.outage();
    RelayState state = outage.empty() ? phase : RelayState::retrying;
    const std::string* trouble = outage.empty() ? &hold_up : &outage;
    std::string_view event_id;
    if (blockage != nullptr) {
        state = RelayState::blocked;
        trouble = &blockage->cause;
        event_id = blockage->event_id;
    } else if (const FailingEvents::Failure* failure = failing_.oldest()) {
        state = RelayState::retrying;
        trouble = &failure->cause;
        event_id = failure->event_id.value();
    }
    named_id_ = event_id;
    // A receiver that is merely slow would fill the log with its silences.
    log_trouble(state, *trouble);
    const TimestampTz now = GetCurrentTimestamp();
    const std::string silence = describe_silence(courier_.unanswered_since(), now);
    if (state == phase && !silence.empty()) {
        state = RelayState::retrying;
        trouble = &silence;
    }
    const Window::Entry* oldest = window().unanswered(window().first_number());

    status_.update([&](pg::shared::Activity& activity) {
        if (activity.counters.delivered != counters_.delivered || reading_from == 0 || state != phase)
            activity.failure.assign("");
        activity.state = state;
        activity.sender_pid = courier_.sender_pid();
        activity.counters = counters_;
        activity.awaits_sink = oldest != nullptr;
        activity.behind_since = oldest != nullptr ? oldest->commit_time : reading_from;
        activity.reported_at = now;
        activity.trouble.assign(*trouble);
        activity.blocked_event_id.assign(event_id);
    });
}

void Delivery::log_trouble(RelayState state, const std::string& trouble) {
    const auto is_trouble = [](RelayState each) {
        return each == RelayState::retrying || each == RelayState::blocked;
    };
    const RelayState before = std::exchange(logged_state_, state);
    if (state == before || (!is_trouble(state) && !is_trouble(before)))
        return;
    const std::string stream = "pg_outbox stream " + in_quotes(config_.name);
    if (state == RelayState::retrying)
        pg::report(WARNING, stream + " is retrying: " + trouble);
    else if (state == RelayState::blocked)
        pg::report(WARNING,
                   stream + " is blocked by event " + in_quotes(blockages_.begin()->second.event_id) + ": " +
                       trouble,
                   "Remove the cause, or set the event aside with outbox.skip_event().");
    else
        pg::report(LOG, stream + " is delivering again");
}

} // namespace outbox
