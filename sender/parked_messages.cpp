#include "sender/parked_messages.hpp"

#include <algorithm>

namespace outbox {

void ParkedMessages::add(Parked parked, Instant now, const Outcome& failure) {
    parked.backoff.fail(now, failure.after);
    last_cause_ = failure.cause;
    waiting_.emplace(parked.backoff.until(), parked);
}

ParkedMessages::ByTime::const_iterator ParkedMessages::next(std::uint64_t last) const {
    return std::ranges::find_if(waiting_,
                                [&](const auto& due) { return due.second.entry->message.number <= last; });
}

Instant ParkedMessages::start_time(std::uint64_t last, std::size_t most) const {
    const auto due = next(last);
    if (due == waiting_.end() || in_flight_ >= (is_failing_ ? 1 : most))
        return never;
    return std::max(due->first, backoff_.until());
}

ParkedMessages::Parked ParkedMessages::take(std::uint64_t last) {
    ++in_flight_;
    return waiting_.extract(next(last)).mapped();
}

void ParkedMessages::land(Instant now, bool has_failed) {
    --in_flight_;
    if (!has_failed)
        return;
    is_failing_ = true;
    backoff_.fail(now);
}

void ParkedMessages::note_success() {
    is_failing_ = false;
    backoff_ = Backoff();
}

std::string_view ParkedMessages::cause(std::uint64_t last) const {
    return in_flight_ > 0 || next(last) != waiting_.end() ? last_cause_ : std::string_view();
}

} // namespace outbox
