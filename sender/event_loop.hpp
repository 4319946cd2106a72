#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include <poll.h>

#include "sender/clock.hpp"

namespace outbox {

// The sender's one thread waits here. Callbacks may watch, unwatch, start and stop freely.
class EventLoop {
public:
    using Ready = std::function<void(short events)>;

    // Level-triggered, with poll()'s flags. Watching a descriptor again replaces its events and callback.
    void watch(int descriptor, short events, Ready ready);
    void unwatch(int descriptor);

    // Waits for a descriptor, a timer, a signal or `deadline`, then runs the callbacks that are due.
    void run_once(Instant deadline);

    // Fires once for each start(), and never from within it. Its own callback must not destroy it.
    class Timer {
    public:
        Timer(EventLoop& loop, std::function<void()> fire);
        Timer(const Timer&) = delete;
        Timer& operator=(const Timer&) = delete;
        ~Timer();

        void start(Duration delay) { due_ = Clock::now() + delay; }
        void stop() { due_ = never; }
        bool running() const { return due_ != never; }

    private:
        friend class EventLoop;

        EventLoop& loop_;
        std::function<void()> fire_;
        std::uint64_t serial_;
        Instant due_ = never;
    };

private:
    struct Watch {
        short events = 0;
        Ready ready;
    };

    int timeout_until(Instant deadline) const;
    void fire_timers();

    std::map<int, Watch> watches_;
    std::map<std::uint64_t, Timer*> timers_;
    std::uint64_t timers_made_ = 0;
    std::vector<pollfd> polled_;
};

} // namespace outbox
