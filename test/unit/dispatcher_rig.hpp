#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sender/dispatcher.hpp"

namespace outbox::test {

using Numbers = std::vector<std::uint64_t>;

inline const Outcome ok = Outcome::delivered();
inline const Outcome down = Outcome::retry("down");

struct FakeSink : Sink {
    struct Request {
        const Batch* batch;
        Completion complete;
    };

    SinkLimits limits() const override { return given_limits; }
    void send(const Batch& batch, Completion complete) override {
        if (broken)
            throw std::runtime_error("broken");
        requests.push_back({&batch, std::move(complete)});
    }
    void describe(std::string_view, Described described) override { described(description); }

    SinkLimits given_limits;
    std::deque<Request> requests;
    TopicDescription description;
    bool broken = false;
};

// A dispatcher between a fake sink and a fake relay, on a clock that only the test moves.
struct Rig {
    explicit Rig(Ordering ordering, std::size_t messages = 100, std::size_t requests = 4) {
        sink.given_limits = {messages, 1000, requests, ordering};
        dispatcher.emplace(sink, answers, [this] { return now; });
    }

    void add(std::optional<std::string_view> key, std::string_view topic = "t", std::size_t bytes = 1) {
        const std::string body(bytes, 'x');
        Buffer frame;
        frames::write(frame, Message{++last_number, topic, key, "id", {}, body, "", hold});
        std::string_view rest = frame.view();
        dispatcher->add(frames::take(rest).value().fields);
    }
    // A message for each letter, which is its key; a dot has none.
    void add_keys(std::string_view keys) {
        for (const char& key : keys)
            add(key == '.' ? std::nullopt : std::optional(std::string_view(&key, 1)));
    }

    std::vector<Numbers> in_flight() {
        dispatcher->dispatch();
        std::vector<Numbers> all;
        for (const FakeSink::Request& request : sink.requests) {
            all.emplace_back();
            for (const Message* message : request.batch->messages)
                all.back().push_back(message->number);
        }
        return all;
    }

    void answer(const std::vector<Outcome>& outcomes, std::size_t index = 0) {
        dispatcher->dispatch();
        const Sink::Completion complete = sink.requests.at(index).complete;
        sink.requests.erase(sink.requests.begin() + static_cast<std::ptrdiff_t>(index));
        complete(outcomes);
        read_answers();
    }

    // Moves the clock to the dispatcher's next appointment.
    Clock::duration wait() {
        const Instant wake = dispatcher->dispatch();
        read_answers();
        return wake == never ? Duration() : wake - std::exchange(now, wake);
    }

    void read_answers() {
        std::string_view rest = answers.unwritten().view();
        while (const auto frame = frames::take(rest)) {
            if (frames::Delivered range; frame->type == frames::Type::delivered) {
                frames::read(frame->fields, range);
                ++ranges;
                for (std::uint64_t i = 0; i < range.count; ++i)
                    delivered.push_back(range.first + i);
            } else if (frames::Rejected refusal; frame->type == frames::Type::rejected) {
                frames::read(frame->fields, refusal);
                rejected.push_back(refusal.number);
            } else if (frames::Failing report; frame->type == frames::Type::failing) {
                frames::read(frame->fields, report);
                if (report.cause.empty())
                    failing.erase(report.number);
                else
                    failing[report.number] = report.is_topic_wide;
            } else {
                frames::Description description;
                frames::read(frame->fields, description);
                descriptions.emplace_back(description.properties);
            }
        }
        answers.unwritten().clear();
    }

    FakeSink sink;
    Answers answers;
    Instant now = Instant() + std::chrono::hours(1);
    std::optional<Dispatcher> dispatcher;
    bool hold = false;
    std::uint64_t last_number = 0;
    Numbers delivered;
    Numbers rejected;
    std::map<std::uint64_t, bool> failing; // and whether their whole topic is
    std::vector<std::string> descriptions;
    int ranges = 0;
};

} // namespace outbox::test
