#pragma once

#include <deque>
#include <map>
#include <string>

#include "cli/monitor/observer.hpp"

namespace outbox::cli {

// What the page shows of the past. It is bounded, and only in memory.
class History {
public:
    static constexpr std::size_t most_samples = 180;

    // Returns the snapshot with "errors", and each stream with "history": [time, rate, lag].
    Json extend(Json snapshot);

private:
    struct Error {
        std::string source;
        std::string message;
        double first_seen;
        double last_seen;
    };

    void note_error(const std::string& source, const Json& message, double time);

    std::map<std::string, std::deque<Json>> samples_;
    std::deque<Error> errors_; // the newest first
    double previous_time_ = 0;
};

} // namespace outbox::cli
