#pragma once

#include "bgworker/worker.hpp"

#include <algorithm>
#include <climits>

extern "C" {
#include "utils/timeout.h"
}

namespace outbox::worker {

// For a scope that runs a user's code, which can catch a cancellation but not a termination.
class TimeLimit {
public:
    explicit TimeLimit(Milliseconds limit) {
        pg::call([&] { enable_timeout_after(STATEMENT_TIMEOUT, static_cast<int>(limit.count())); });
        set_deadline(std::min(limit + Milliseconds(5000), Milliseconds(INT_MAX)));
    }
    TimeLimit(const TimeLimit&) = delete;
    TimeLimit& operator=(const TimeLimit&) = delete;
    ~TimeLimit() {
        disable_timeout(STATEMENT_TIMEOUT, false);
        cancel_deadline();
    }
};

} // namespace outbox::worker
