#include "sender/event_loop.hpp"

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

namespace outbox {

EventLoop::Timer::Timer(EventLoop& loop, std::function<void()> fire)
    : loop_(loop), fire_(std::move(fire)), serial_(++loop.timers_made_) {
    loop_.timers_.emplace(serial_, this);
}

EventLoop::Timer::~Timer() {
    loop_.timers_.erase(serial_);
}

void EventLoop::watch(int descriptor, short events, Ready ready) {
    watches_[descriptor] = {events, std::move(ready)};
}

void EventLoop::unwatch(int descriptor) {
    watches_.erase(descriptor);
}

void EventLoop::run_once(Instant deadline) {
    polled_.clear();
    for (const auto& [descriptor, watch] : watches_)
        polled_.push_back({descriptor, watch.events, 0});
    if (poll(polled_.data(), polled_.size(), timeout_until(deadline)) < 0 && errno != EINTR)
        throw std::system_error(errno, std::generic_category(), "poll");

    for (const pollfd& polled : polled_) {
        const auto watch = watches_.find(polled.fd);
        if (polled.revents == 0 || watch == watches_.end())
            continue;
        const Ready ready = watch->second.ready; // a copy, since it may unwatch itself
        ready(polled.revents);
    }
    fire_timers();
}

int EventLoop::timeout_until(Instant deadline) const {
    for (const auto& [serial, timer] : timers_)
        deadline = std::min(deadline, timer->due_);
    if (deadline == never)
        return -1;
    const auto left = std::chrono::ceil<Duration>(deadline - Clock::now());
    return static_cast<int>(std::clamp<Duration::rep>(left.count(), 0, INT_MAX));
}

void EventLoop::fire_timers() {
    const Instant now = Clock::now();
    for (auto next = timers_.begin(); next != timers_.end();) {
        const auto [serial, timer] = *next;
        if (timer->due_ <= now) {
            timer->stop();
            timer->fire_();
        }
        next = timers_.upper_bound(serial);
    }
}

} // namespace outbox
