#include "bgworker/sender/dispatcher.hpp"

#include <algorithm>
#include <limits>
#include <queue>

#include "common/frames.hpp"

namespace outbox {
namespace {

// A rejected message passes only once someone has changed the broker.
constexpr Duration first_held_delay{1000};
// After a request that the sink returned untouched and without a reason.
constexpr Duration busy_delay{5};
constexpr std::size_t small_request = 64;
constexpr std::size_t most_spare_headers = 16;

} // namespace

Dispatcher::Dispatcher(Sink& sink, Answers& answers, std::function<Instant()> now)
    : sink_(sink), answers_(answers), now_(std::move(now)), ordering_(sink.limits().ordering),
      describer_(sink, answers, now_) {}

void Dispatcher::add(std::string_view fields) {
    if (spares_.empty())
        spares_.emplace_back(memory_);
    TopicQueue::Entry& entry = spares_.front();
    entry.fields = fields;
    frames::read(entry.fields, entry.message);
    entry.weight = sink_.weight(entry.message);
    entry.batch_limit = TopicQueue::Entry::unlimited;
    find_topic(entry.message.topic).queue.add(spares_);
    ++unanswered_;
}

void Dispatcher::refuse(const Message& message, const Outcome& rejection) {
    answers_.rejected(message.number, rejection.cause, rejection.detail);
    is_blocked_ = is_blocked_ || message.hold_if_rejected;
}

void Dispatcher::retire(Topic& topic, TopicQueue::Handle entry) {
    held_.erase(entry->message.number);
    --unanswered_;
    topic.queue.remove(entry, spares_);
    entry->fields.clear();
    entry->fields.shrink_to_fit();
    if (entry->message.headers.capacity() > most_spare_headers)
        spares_.pop_front();
}

Dispatcher::Topic& Dispatcher::find_topic(std::string_view name) {
    auto found = topics_.find(name);
    if (found == topics_.end()) {
        found = topics_.try_emplace(std::string(name), ordering_).first;
        found->second.name = found->first;
    }
    return found->second;
}

std::uint64_t Dispatcher::last_allowed() const {
    return held_.empty() ? std::numeric_limits<std::uint64_t>::max() : held_.begin()->first;
}

// `never` if the topic waits for a message or an outcome, rather than for the clock.
Instant Dispatcher::start_time(const Topic& topic) const {
    const TopicQueue::Entry* next = topic.queue.next();
    if (next == nullptr || next->message.number > last_allowed())
        return never;
    // In an outage one request at a time is enough to see it end.
    if (topic.requests > 0 && (topic.closed || next->suspect() || !topic.outage.empty()))
        return never;
    const auto held = held_.find(next->message.number);
    return std::max({topic.backoff.until(), held == held_.end() ? Instant{} : held->second.until(),
                     topic.requests > 0 ? topic.gathers_until : Instant{}});
}

Instant Dispatcher::dispatch() {
    const Instant wake = start_requests();
    return std::min(wake, describer_.dispatch());
}

Instant Dispatcher::start_requests() {
    const SinkLimits limits = sink_.limits();
    if (requests_.size() >= limits.requests)
        return never;
    std::erase_if(topics_, [](const auto& named) { return named.second.queue.empty(); });

    // The topic with the oldest message goes first.
    using Candidate = std::pair<std::uint64_t, Topic*>;
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const Instant now = now_();
    Instant wake = never;
    const auto consider = [&](Topic& topic) {
        if (const Instant time = start_time(topic); time <= now)
            candidates.emplace(topic.queue.next()->message.number, &topic);
        else
            wake = std::min(wake, time);
    };
    for (auto& [name, topic] : topics_)
        consider(topic);

    const std::uint64_t completions = completions_;
    while (!candidates.empty() && requests_.size() < limits.requests) {
        Topic& topic = *candidates.top().second;
        candidates.pop();
        if (start_time(topic) <= now)
            start(topic, limits);
        consider(topic);
    }
    // A request that ended at once may have freed a topic that was passed over.
    return completions == completions_ ? wake : now;
}

void Dispatcher::start(Topic& topic, const SinkLimits& limits) {
    const auto request = requests_.emplace(requests_.end());
    request->topic = &topic;
    request->failures = topic.failures;
    request->entries = topic.queue.take(limits, last_allowed());
    request->batch.topic = topic.name;
    request->batch.suspect = request->entries.front()->suspect();
    request->batch.messages.reserve(request->entries.size());
    for (const TopicQueue::Handle entry : request->entries)
        request->batch.messages.push_back(&entry->message);
    topic.closed = request->batch.suspect;
    ++topic.requests;
    // A request for each commit would overload a broker long before the events themselves do.
    const bool is_trickle = request->entries.size() < small_request && topic.queue.next() == nullptr;
    topic.gathers_until = is_trickle ? now_() + limits.linger : Instant{};

    try {
        sink_.send(request->batch,
                   [this, request](const std::vector<Outcome>& outcomes) { complete(request, outcomes); });
    } catch (const std::bad_alloc&) {
        throw; // the sink may have kept part of the request
    } catch (const std::exception& failure) {
        complete(request, {Outcome::retry(failure.what())});
    }
}

void Dispatcher::complete(RequestHandle request, const std::vector<Outcome>& outcomes) {
    Topic& topic = *request->topic;
    Tally tally;
    for (std::size_t i = 0; i < request->entries.size(); ++i) {
        const TopicQueue::Handle entry = request->entries[i];
        if (apply(*request, *entry, outcomes.at(outcomes.size() == 1 ? 0 : i), tally)) {
            retire(topic, entry);
        } else {
            topic.queue.put_back(entry);
            ++tally.returned;
        }
    }
    --topic.requests;
    pace(*request, tally);
    requests_.erase(request);
    ++completions_;
}

// Returns whether the entry has had its final answer.
bool Dispatcher::apply(const Request& request, TopicQueue::Entry& entry, const Outcome& outcome,
                       Tally& tally) {
    const bool pipelined = ordering_ == Ordering::pipelined;
    const std::size_t size = request.entries.size();

    switch (outcome.kind) {
    case Outcome::Kind::delivered:
        tally.progress = true;
        answers_.delivered(entry.message.number);
        return true;
    case Outcome::Kind::again:
        return false;
    case Outcome::Kind::retry:
        tally.outage = tally.outage != nullptr ? tally.outage : &outcome;
        tally.after = std::max(tally.after, outcome.after);
        return false;
    case Outcome::Kind::split:
        // A pipelining sink merges requests, so the blame may lie with another one.
        if (size > 1 || (pipelined && !request.batch.suspect)) {
            tally.progress = true;
            entry.batch_limit = pipelined ? 1 : (size + 1) / 2;
            return false;
        }
        break;
    case Outcome::Kind::rejected:
        break;
    }
    tally.progress = true;
    return reject(entry, outcome);
}

bool Dispatcher::reject(TopicQueue::Entry& entry, const Outcome& outcome) {
    const std::uint64_t number = entry.message.number;
    describer_.doubt(entry.message.topic);
    if (!entry.message.hold_if_rejected) {
        answers_.rejected(number, outcome.cause, outcome.detail);
        return true;
    }

    entry.batch_limit = 1;
    // Behind another held message, it is reported when its turn comes.
    if (number <= last_allowed()) {
        const auto [held, is_new] = held_.try_emplace(number, first_held_delay);
        held->second.fail(now_());
        if (is_new)
            answers_.rejected(number, outcome.cause, outcome.detail);
    }
    return false;
}

void Dispatcher::pace(const Request& request, const Tally& tally) {
    Topic& topic = *request.topic;
    if (tally.returned > 0 && ordering_ == Ordering::pipelined)
        topic.closed = true;

    // Requests that were in flight together fail together: that is one failure, and none of them ends it.
    const bool current = request.failures == topic.failures;
    if (current && tally.progress) {
        topic.backoff.reset();
        topic.outage.clear();
    }
    if (tally.outage == nullptr) {
        if (!tally.progress && topic.requests == 0)
            topic.backoff.wait(now_(), busy_delay);
    } else if (current) {
        ++topic.failures;
        topic.outage = tally.outage->cause.empty() ? "the sink failed" : tally.outage->cause;
        topic.backoff.fail(now_(), tally.after);
    } else {
        topic.backoff.wait(now_(), tally.after);
    }
}

std::string_view Dispatcher::outage() const {
    if (const std::string_view stall = sink_.stall(); !stall.empty())
        return stall;
    for (const auto& [name, topic] : topics_) {
        // A topic that waits behind a held message cannot learn that its outage is over.
        const TopicQueue::Entry* next = topic.queue.next();
        const bool trying = topic.requests > 0 || (next != nullptr && next->message.number <= last_allowed());
        if (trying && !topic.outage.empty())
            return topic.outage;
    }
    return describer_.outage();
}

} // namespace outbox
