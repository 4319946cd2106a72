#include "cli/monitor/history.hpp"

#include <algorithm>

namespace outbox::cli {

Json History::extend(Json snapshot) {
    const double time = snapshot["time"];
    // A stream that is out of sight gets a gap, and is forgotten once nothing else is left of it.
    for (auto& [stream, samples] : samples_) {
        samples.push_back(Json::array({time, nullptr, nullptr}));
        if (samples.size() > most_samples)
            samples.pop_front();
    }
    for (Json& stream : snapshot["streams"]) {
        std::deque<Json>& samples = samples_[text_of(stream["stream"]) + " " + text_of(stream["database"])];
        if (samples.empty())
            samples.emplace_back();
        samples.back() = Json::array({time, stream["rate"], stream["lag_seconds"]});
        stream["history"] = samples;
    }
    std::erase_if(samples_, [](const auto& entry) {
        return std::ranges::all_of(entry.second,
                                   [](const Json& at) { return at[1].is_null() && at[2].is_null(); });
    });

    for (const auto& [list, noun, name] :
         {std::array{"streams", "stream", "stream"}, std::array{"publishers", "publisher", "publisher"},
          std::array{"backfills", "backfill of", "table"}})
        for (const Json& row : snapshot[list])
            if (row["state"] == "retrying" || row["state"] == "blocked" || row["state"] == "stopped")
                note_error(noun + (" " + text_of(row[name])) + " in " + text_of(row["database"]),
                           row["last_error"], time);
    if (snapshot["health"] == "unreachable")
        note_error("server", snapshot["problems"][0]["message"], time);

    Json& errors = snapshot["errors"] = Json::array();
    for (const Error& error : errors_)
        errors.push_back({{"source", error.source},
                          {"message", error.message},
                          {"first_seen", error.first_seen},
                          {"last_seen", error.last_seen}});
    previous_time_ = time;
    return snapshot;
}

void History::note_error(const std::string& source, const Json& message, double time) {
    constexpr std::size_t most_errors = 50;
    const std::string text = text_of(message);
    const auto lasting = std::ranges::find_if(errors_, [&](const Error& error) {
        return error.last_seen >= previous_time_ && error.source == source && error.message == text;
    });
    if (lasting != errors_.end()) {
        lasting->last_seen = time;
        return;
    }
    errors_.push_front({source, text, time, time});
    if (errors_.size() > most_errors)
        errors_.pop_back();
}

} // namespace outbox::cli
