#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "bgworker/sender/answers.hpp"
#include "bgworker/sender/backoff.hpp"
#include "bgworker/sender/sink.hpp"

namespace outbox {

// Gets the relay the topic descriptions that it asked for, and keeps them current.
class Describer {
public:
    static constexpr Duration refresh_interval{60'000};
    static constexpr Duration least_interval{1000};

    Describer(Sink& sink, Answers& answers, std::function<Instant()> now);

    void request(std::string_view topic);
    // A rejection may mean that the topic has changed.
    void doubt(std::string_view topic);
    // Asks the sink whatever is due. Returns when to call it again if nothing else happens.
    Instant dispatch();

    bool owes_description() const { return owed_ > 0; }
    // Why a description is overdue, or nothing. A failed refresh is no outage.
    std::string_view outage() const;

private:
    struct Topic {
        std::optional<std::string> properties;
        bool owed = false;
        bool asking = false;
        Instant asked_at{};
        Instant due = never;
        Backoff backoff;
        std::string failure;
    };

    void schedule(Topic& topic, Instant due);
    void ask(std::string_view name, Topic& topic);
    void receive(std::string_view name, Topic& topic, const TopicDescription& description);

    Sink& sink_;
    Answers& answers_;
    std::function<Instant()> now_;
    std::map<std::string, Topic, std::less<>> topics_;
    std::size_t owed_ = 0;
    Instant wake_ = never;
};

} // namespace outbox
