#pragma once

#include <algorithm>
#include <random>

#include "sender/clock.hpp"

namespace outbox {

// When to try again: twice as long after each failure, jittered so that streams do not return together.
class Backoff {
public:
    static constexpr Duration shortest{50};
    static constexpr Duration longest{10'000};
    static constexpr Duration longest_requested{600'000};

    explicit Backoff(Duration first = shortest) : first_(first), next_(first) {}

    // `requested` is the peer's Retry-After.
    void fail(Instant now, Duration requested = {}) {
        static std::minstd_rand random(std::random_device{}());
        const Duration jittered(
            std::uniform_int_distribution<Duration::rep>(next_.count() / 2, next_.count())(random));
        next_ = std::min(next_ * 2, longest);
        wait(now, std::max(jittered, requested));
    }
    // Delays the next attempt without counting a failure.
    void wait(Instant now, Duration delay) {
        until_ = std::max(until_, now + std::min(delay, longest_requested));
    }
    // Bounds the delay after the next failure.
    void limit(Duration most) { next_ = std::min(next_, most); }
    // Forgets the failures, but not a delay that is already running.
    void reset() { next_ = first_; }

    Instant until() const { return until_; }

private:
    Duration first_;
    Duration next_;
    Instant until_{};
};

} // namespace outbox
