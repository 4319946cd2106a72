#pragma once

#include <algorithm>
#include <chrono>

namespace outbox {

// When to start a process again that keeps failing: the delay doubles, up to a cap.
class RestartDelay {
public:
    using Clock = std::chrono::steady_clock;
    using Milliseconds = std::chrono::milliseconds;

    RestartDelay(Milliseconds first, Milliseconds longest)
        : first_(first), longest_(longest), delay_(first) {}

    void fail(Clock::time_point now = Clock::now()) {
        // After long enough without one, a failure starts a new series.
        if (now - until_ > 3 * longest_)
            delay_ = first_;
        until_ = now + delay_;
        delay_ = std::min(delay_ * 2, longest_);
    }
    void reset() { *this = RestartDelay(first_, longest_); }
    bool is_over(Clock::time_point now = Clock::now()) const { return now >= until_; }
    Milliseconds remaining(Clock::time_point now = Clock::now()) const {
        return is_over(now) ? Milliseconds(0) : std::chrono::ceil<Milliseconds>(until_ - now);
    }

private:
    Milliseconds first_;
    Milliseconds longest_;
    Milliseconds delay_;
    Clock::time_point until_;
};

} // namespace outbox
