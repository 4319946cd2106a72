#include <numeric>
#include <random>
#include <set>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "test/unit/dispatcher_rig.hpp"

namespace outbox::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::IsEmpty;

TEST(Dispatcher, BatchesByTopicCountAndBytesOldestFirst) {
    Rig rig(Ordering::pipelined, 3, 10);
    rig.add("k", "z");
    rig.add_keys("kkkk");
    rig.add("k", "t", 5000);
    rig.add("k", "z");
    EXPECT_EQ(rig.in_flight(), (std::vector<Numbers>{{1, 7}, {2, 3, 4}, {5}, {6}}));
}

TEST(Dispatcher, ATrickleGathersOnlyBehindAnUnansweredRequest) {
    Rig rig(Ordering::pipelined);
    rig.sink.given_limits.linger = 5ms;
    rig.add_keys("a");
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{1}));
    rig.add_keys("b");
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{1}));
    rig.add_keys("c");
    rig.answer({ok});
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{2, 3}));
    rig.add_keys("d");
    EXPECT_EQ(rig.wait(), 5ms);
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{2, 3}, Numbers{4}));
}

TEST(Dispatcher, ABacklogInSmallRequestsDoesNotLinger) {
    Rig rig(Ordering::pipelined, 1);
    rig.sink.given_limits.linger = 5ms;
    rig.add_keys("abc");
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{1}, Numbers{2}, Numbers{3}));
}

TEST(Dispatcher, CoalescesAnswersButNotAcrossGaps) {
    Rig rig(Ordering::pipelined);
    rig.add_keys("abc");
    rig.last_number += 5;
    rig.add_keys("de");
    rig.answer({ok});
    EXPECT_THAT(rig.delivered, ElementsAre(1, 2, 3, 9, 10));
    EXPECT_EQ(rig.ranges, 2);
    EXPECT_FALSE(rig.dispatcher->owes_answers());
    EXPECT_EQ(rig.dispatcher->dispatch(), never);
}

TEST(Dispatcher, AHalfFailedRequestHoldsBackOnlyTheFailedKey) {
    Rig rig(Ordering::message_per_key);
    rig.add_keys("abab..");
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{1, 2, 5, 6}));
    rig.answer({down, ok, ok, ok});
    rig.wait();
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{1, 4}));
}

TEST(Dispatcher, AKeyIsInOneRequestAtATime) {
    Rig rig(Ordering::request_per_key, 2);
    rig.add_keys("aaab");
    EXPECT_EQ(rig.in_flight(), (std::vector<Numbers>{{1, 2}, {4}}));
    rig.answer({ok});
    EXPECT_EQ(rig.in_flight(), (std::vector<Numbers>{{4}, {3}}));
}

TEST(Dispatcher, BacksOffUpToACapAndRecovers) {
    Rig rig(Ordering::message_per_key);
    rig.add_keys("a");
    for (Duration longest = 50ms; longest < 1min; longest *= 2) {
        rig.answer({down});
        EXPECT_THAT(rig.in_flight(), IsEmpty());
        const auto waited = rig.wait();
        EXPECT_LE(waited, std::min(longest, Backoff::longest));
        EXPECT_GE(waited, std::min(longest, Backoff::longest) / 2);
        EXPECT_EQ(rig.dispatcher->outage(), "down");
    }
    rig.answer({ok});
    EXPECT_EQ(rig.dispatcher->outage(), "");
}

TEST(Dispatcher, HonoursRetryAfterUpToACap) {
    Rig rig(Ordering::message_per_key);
    rig.add_keys("a");
    rig.answer({Outcome::retry("busy", 30s)});
    EXPECT_EQ(rig.wait(), 30s);
    rig.answer({Outcome::retry("busy", 600s)});
    EXPECT_EQ(rig.wait(), 600s);
    rig.answer({Outcome::retry("busy", 24h)});
    EXPECT_EQ(rig.wait(), 600s);
}

TEST(Dispatcher, RequestsThatFailTogetherCountOnceAndOneOtherProbes) {
    Rig rig(Ordering::message_per_key, 1);
    rig.add_keys("abcdefg");
    for (const Outcome& outcome : {down, down, down, ok})
        rig.answer({outcome});
    EXPECT_EQ(rig.dispatcher->outage(), "down");
    EXPECT_THAT(rig.in_flight(), IsEmpty());
    rig.now += Backoff::shortest;
    EXPECT_THAT(rig.in_flight(), ElementsAre(ElementsAre(testing::Le(3)), testing::_, Numbers{5}));
}

// Answers each request by `outcome_of` its numbers, for so long. Returns how many requests there were.
int serve(Rig& rig, Duration time, const std::function<Outcome(const Numbers&)>& outcome_of) {
    int requests = 0;
    for (const Instant end = rig.now + time; rig.now < end && rig.dispatcher->owes_answers();) {
        if (const std::vector<Numbers> in_flight = rig.in_flight(); in_flight.empty()) {
            rig.wait();
        } else {
            rig.answer({outcome_of(in_flight.front())});
            ++requests;
        }
    }
    return requests;
}

TEST(Dispatcher, AMessageThatKeepsFailingHoldsUpOnlyItsKey) {
    for (const Ordering ordering : {Ordering::message_per_key, Ordering::request_per_key})
        for (const std::size_t batch : {1U, 7U, 100U})
            for (const std::uint64_t bad : {1U, 2U, 58U, 150U})
                for (const Outcome& failure : {Outcome::failed("500"), Outcome::retry("503")}) {
                    SCOPED_TRACE(testing::Message() << "batch " << batch << ", message " << bad);
                    Rig rig(ordering, batch);
                    for (int round = 0; round < 40; ++round)
                        rig.add_keys("abcde");
                    const auto outcome_of = [&](const Numbers& numbers) {
                        return std::ranges::count(numbers, bad) > 0 ? failure : ok;
                    };
                    serve(rig, 5s, outcome_of);
                    EXPECT_EQ(rig.delivered.size(), 200 - ((200 - bad) / 5 + 1));

                    rig.add_keys("z");
                    serve(rig, 30s, outcome_of);
                    EXPECT_EQ(rig.delivered.back(), 201U);
                    EXPECT_THAT(rig.failing, testing::Contains(testing::Pair(bad, false)));
                    EXPECT_THAT(rig.rejected, IsEmpty());
                }
}

TEST(Dispatcher, GetsPastARunOfFailingMessages) {
    Rig rig(Ordering::request_per_key, 1);
    rig.add_keys(std::string(300, '.'));
    serve(rig, 60s, [](const Numbers& numbers) { return numbers[0] <= 100 ? Outcome::failed("410") : ok; });
    EXPECT_EQ(rig.delivered.size(), 200U);
}

TEST(Dispatcher, FindsGoodMessagesBetweenRunsOfFailingOnes) {
    for (const std::size_t batch : {1U, 100U}) {
        Rig rig(Ordering::request_per_key, batch);
        rig.add_keys(std::string(210, '.'));
        serve(rig, 5min, [](const Numbers& numbers) {
            return numbers.front() > 100 && numbers.back() <= 110 ? ok : Outcome::failed("500");
        });
        EXPECT_EQ(rig.delivered.size(), 10U);
    }
}

TEST(Dispatcher, APlainOutageIsNotSearched) {
    Rig rig(Ordering::request_per_key, 1);
    rig.add_keys(std::string(5000, '.'));
    EXPECT_LE(serve(rig, 1min, [](const Numbers&) { return down; }), 45);
}

TEST(Dispatcher, AnOutageCostsTwoRequestsPerDelayHoweverManyMessagesWait) {
    for (const std::size_t batch : {1U, 100U}) {
        Rig rig(Ordering::request_per_key, batch);
        rig.add_keys(std::string(5000, '.'));
        const int requests = serve(rig, 1h, [](const Numbers&) { return Outcome::failed("500"); });
        EXPECT_LE(requests, 256 + 30 + 2 * (1h / (Backoff::longest / 2)));
        serve(rig, 3 * Backoff::longest, [](const Numbers&) { return ok; });
        EXPECT_EQ(rig.delivered.size(), 5000U);
    }
}

TEST(Dispatcher, NamesTheOldestMessageOfAFailingTopicButNoneInAPlainOutage) {
    for (const Ordering ordering : {Ordering::message_per_key, Ordering::pipelined}) {
        Rig rig(ordering);
        rig.add_keys(std::string(200, '.'));
        serve(rig, 1min, [](const Numbers&) { return Outcome::failed("no such topic"); });
        EXPECT_THAT(rig.failing, testing::Contains(testing::Pair(1, true)));
        serve(rig, 1h, [](const Numbers&) { return down; });
        EXPECT_THAT(rig.failing, IsEmpty());
    }
}

TEST(Dispatcher, AnExceptionIsAnOutage) {
    Rig rig(Ordering::message_per_key);
    rig.sink.broken = true;
    rig.add_keys("a");
    EXPECT_THAT(rig.in_flight(), IsEmpty());
    EXPECT_EQ(rig.dispatcher->outage(), "broken");
}

TEST(Dispatcher, DoesNotSpinOnABusySink) {
    Rig rig(Ordering::pipelined);
    rig.add_keys("a");
    rig.answer({Outcome::again()});
    EXPECT_GT(rig.wait(), 0ms);
    EXPECT_EQ(rig.dispatcher->outage(), "");
}

TEST(Dispatcher, BisectsDownToTheBadMessage) {
    Rig rig(Ordering::request_per_key);
    rig.add_keys(std::string(64, '.'));
    int requests = 0;
    for (; rig.dispatcher->owes_answers(); ++requests)
        rig.answer({std::ranges::count(rig.in_flight().at(0), 42) > 0 ? Outcome::split("bad") : ok});
    EXPECT_THAT(rig.rejected, ElementsAre(42));
    EXPECT_EQ(rig.delivered.size(), 63U);
    EXPECT_TRUE(std::ranges::is_sorted(rig.delivered));
    EXPECT_EQ(requests, 13);
}

TEST(Dispatcher, AHeldMessageLetsOnlyEarlierOnesPass) {
    Rig rig(Ordering::message_per_key);
    rig.hold = true;
    rig.add_keys("abc");
    rig.answer({Outcome::again(), Outcome::rejected("bad"), Outcome::rejected("bad")});
    rig.add("d", "other");
    EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{1}));
    rig.answer({ok});

    for (const Outcome& outcome : {Outcome::rejected("bad"), down, ok}) {
        EXPECT_GT(rig.wait(), 0ms);
        EXPECT_THAT(rig.in_flight(), ElementsAre(Numbers{2}));
        rig.answer({outcome});
    }
    EXPECT_THAT(rig.rejected, ElementsAre(2));
    EXPECT_EQ(rig.in_flight(), (std::vector<Numbers>{{3}, {4}}));
}

// Rescanning the queue for each request would make this test take minutes.
TEST(Dispatcher, DrainsALongBacklogOfOneKey) {
    Rig rig(Ordering::message_per_key);
    rig.add_keys(std::string(200'000, 'a'));
    while (rig.dispatcher->owes_answers())
        rig.answer({ok});
    EXPECT_EQ(rig.delivered.size(), 200'000U);
    EXPECT_TRUE(std::ranges::is_sorted(rig.delivered));
}

TEST(Describer, SaysAtOnceThatNothingIsKnownThenReportsOnlyChanges) {
    Rig rig(Ordering::message_per_key);
    rig.sink.description.failure = "no such topic";
    rig.dispatcher->describe("t");
    rig.wait();
    EXPECT_THAT(rig.descriptions, ElementsAre("{}"));

    for (const char* properties : {"1", "1", "2"}) {
        rig.sink.description = {properties, "", {}};
        EXPECT_EQ(rig.wait(), Describer::refresh_interval);
    }
    EXPECT_THAT(rig.descriptions, ElementsAre("{}", "1", "2"));

    rig.sink.description.failure = "a failed refresh";
    rig.wait();
    EXPECT_EQ(rig.dispatcher->outage(), "");
    EXPECT_FALSE(rig.dispatcher->owes_answers());
}

TEST(Describer, AsksAgainSoonAfterARejection) {
    Rig rig(Ordering::message_per_key);
    rig.dispatcher->describe("t");
    rig.add_keys("a");
    rig.answer({Outcome::rejected("bad")});
    rig.sink.description.properties = "changed";
    EXPECT_EQ(rig.wait(), Describer::least_interval);
    rig.wait();
    EXPECT_THAT(rig.descriptions, ElementsAre("{}", "changed"));
}

// Fails in every way that its ordering allows, and checks the order of what it stores.
class FaultyBroker {
public:
    FaultyBroker(Rig& rig, unsigned seed) : rig_(rig), random_(seed) {}

    bool chance(unsigned percent) { return random_() % 100 < percent; }

    void add_message() {
        const std::string key = std::to_string(random_() % 5);
        rig_.add(chance(20) ? std::nullopt : std::optional<std::string_view>(key), chance(50) ? "t" : "u",
                 random_() % 300);
        if (chance(5))
            bad.insert(rig_.last_number);
    }

    void answer_one() {
        const Ordering ordering = rig_.sink.given_limits.ordering;
        const bool pipelined = ordering == Ordering::pipelined;
        const std::size_t index = pipelined ? 0 : random_() % rig_.sink.requests.size();
        const Batch& batch = *rig_.sink.requests[index].batch;
        std::vector<Outcome> outcomes(batch.messages.size(), ok);

        if (spoiled_.erase(&batch) > 0)
            outcomes.assign(outcomes.size(), Outcome::again());
        else if (std::ranges::any_of(batch.messages, [&](const Message* it) { return is_bad(*it); }))
            outcomes.assign(outcomes.size(), Outcome::split("bad"));
        else if (ordering == Ordering::message_per_key)
            std::ranges::generate(outcomes, [&] { return chance(20) ? down : ok; });
        else if (chance(20))
            std::fill_n(outcomes.rbegin(), pipelined ? 1 + random_() % outcomes.size() : outcomes.size(),
                        down);

        for (std::size_t i = 0; i < outcomes.size(); ++i)
            if (outcomes[i].kind == ok.kind)
                store(*batch.messages[i]);
        if (pipelined && outcomes.back().kind != ok.kind)
            for (const FakeSink::Request& later : rig_.sink.requests)
                if (later.batch != &batch && later.batch->topic == batch.topic)
                    spoiled_.insert(later.batch);
        rig_.answer(outcomes, index);
    }

    std::set<std::uint64_t> bad;
    Numbers stored;

private:
    // Someone repairs the broker for a message that blocks the stream.
    bool is_bad(const Message& message) {
        const bool repaired = rig_.hold && std::ranges::count(rig_.rejected, message.number) > 0;
        return bad.contains(message.number) && !repaired;
    }

    void store(const Message& message) {
        stored.push_back(message.number);
        if (!message.key)
            return;
        std::uint64_t& last = last_stored_[std::string(message.topic).append(*message.key)];
        EXPECT_LT(std::exchange(last, message.number), message.number);
    }

    Rig& rig_;
    std::mt19937 random_;
    std::set<const Batch*> spoiled_;
    std::map<std::string, std::uint64_t> last_stored_;
};

void survive_faults(Ordering ordering, unsigned seed) {
    constexpr std::uint64_t count = 300;
    Rig rig(ordering, 1 + seed % 9, 1 + seed % 5);
    rig.hold = seed % 2 == 0;
    FaultyBroker broker(rig, seed);
    for (int step = 0; rig.last_number < count || rig.dispatcher->owes_answers(); ++step) {
        ASSERT_LT(step, 100'000) << "stuck";
        while (rig.last_number < count && broker.chance(70))
            broker.add_message();
        ASSERT_LE(rig.in_flight().size(), rig.sink.given_limits.requests);
        if (!rig.sink.requests.empty() && broker.chance(80))
            broker.answer_one();
        else
            rig.wait();
    }

    Numbers expected(count);
    std::iota(expected.begin(), expected.end(), 1);
    std::erase_if(expected, [&](std::uint64_t number) { return !rig.hold && broker.bad.contains(number); });
    EXPECT_EQ(rig.delivered, broker.stored);
    std::ranges::sort(rig.delivered);
    std::ranges::sort(rig.rejected);
    EXPECT_EQ(rig.delivered, expected);
    EXPECT_EQ(rig.rejected, Numbers(broker.bad.begin(), broker.bad.end()));
    EXPECT_EQ(rig.dispatcher->outage(), "");
}

TEST(Dispatcher, LosesNothingAndKeepsOrderUnderRandomFaults) {
    for (const Ordering ordering :
         {Ordering::message_per_key, Ordering::request_per_key, Ordering::pipelined})
        for (unsigned seed = 0; seed < 180 && !HasFailure(); ++seed) {
            SCOPED_TRACE(testing::Message()
                         << "ordering " << static_cast<int>(ordering) << ", seed " << seed);
            survive_faults(ordering, seed);
        }
}

} // namespace
} // namespace outbox::test
