#pragma once

#include <chrono>

namespace outbox {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = std::chrono::milliseconds;

inline constexpr Instant never = Instant::max();

} // namespace outbox
