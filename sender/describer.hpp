#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "sender/answers.hpp"
#include "sender/backoff.hpp"
#include "sender/sinks/sink.hpp"

namespace outbox {

// Gets the relay the topic descriptions that it asked for, and keeps them current.
class Describer {
public:
    static constexpr Duration refresh_interval{60'000};
    static constexpr Duration least_interval{1000};

    Describer(Sink& sink, Answers& answers, std::function<Instant()> now);

    void request(std::string_view topic);
    // The relay has this description from an earlier sender.
    void assume(std::string_view topic, std::string_view properties);
    // A failure may mean that the topic has changed.
    void doubt(std::string_view topic);
    // Asks the sink whatever is due. Returns when to call it again if nothing else happens.
    Instant dispatch();

    bool owes_description() const { return owed_ > 0; }
    // The first description that the relay got, or nothing. It writes no message for another, but restarts.
    std::string_view written_for(std::string_view topic) const;

private:
    struct Topic {
        std::string written_for;
        std::string properties; // the last that the relay got
        bool owed = false;
        bool asking = false;
        bool has_failed = false;
        Instant asked_at{};
        Instant due = never;
        Backoff backoff;
    };

    void schedule(Topic& topic, Instant due);
    void ask(std::string_view name, Topic& topic);
    void receive(std::string_view name, Topic& topic, const TopicDescription& description, bool is_owed);

    Sink& sink_;
    Answers& answers_;
    std::function<Instant()> now_;
    std::map<std::string, Topic, std::less<>> topics_;
    std::size_t owed_ = 0;
    Instant wake_ = never;
};

} // namespace outbox
