#include <gmock/gmock.h>

#include "test/unit/delivery_rig.hpp"

namespace outbox::delivery_test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Four of these fill the window.
const std::string large(Window::most_bytes / 4, '1');

using Confirming = DeliveryRig;
using OnErrorRetry = DeliveryRig;
using OnErrorSkip = DeliveryRig;
using OnErrorDeadLetter = DeliveryRig;
using SkipEvent = DeliveryRig;
using LostSender = DeliveryRig;
using FullWindow = DeliveryRig;
using Truncates = DeliveryRig;
using Descriptions = DeliveryRig;

TEST_F(Confirming, StopsAtTheOldestUnansweredEvent) {
    start();
    for (const char* id : {"a", "b", "c"})
        push(id);
    deliver(2, 2);
    EXPECT_EQ(settled_lsn(), 0);
    EXPECT_FALSE(is_settled(1));
    EXPECT_TRUE(is_settled(2));
    deliver(1);
    EXPECT_EQ(settled_lsn(), 3);
    EXPECT_FALSE(policy->holds_back_slot());
}

TEST_F(Confirming, IgnoresAnswersForWhatIsAnsweredOrWasNeverSent) {
    start(OnError::dead_letter);
    push("a");
    deliver(1, 5);
    deliver(1);
    reject(1);
    push("b");
    EXPECT_EQ(settled_lsn(), 1);
    EXPECT_EQ(policy->counters().delivered, 1);
    EXPECT_FALSE(policy->holds_back_slot());
}

TEST_F(Confirming, PassesEventsThatAreFilteredOrOfOtherTypes) {
    settings.event_types = "order";
    settings.policy.filter = "any";
    start();
    EXPECT_EQ(push("a", {.payload = "foreign"}), 0);
    EXPECT_EQ(push("b", {.type = "invoice"}), 0);
    EXPECT_THAT(sent, IsEmpty());
    EXPECT_EQ(settled_lsn(), 2);
    EXPECT_EQ(policy->counters().filtered, 1);
}

TEST_F(Confirming, WaitsForADeleteAndItsTombstone) {
    settings.format_options["tombstones_on_delete"] = "true";
    start();
    EXPECT_EQ(push("a", {.op = Op::remove}), 2);
    ASSERT_EQ(sent.size(), 2);
    EXPECT_TRUE(sent[0].has_body);
    EXPECT_FALSE(sent[1].has_body);
    deliver(2);
    EXPECT_FALSE(policy->is_answered(2));
    EXPECT_FALSE(is_settled(1));
    deliver(1);
    EXPECT_EQ(settled_lsn(), 1);
    EXPECT_EQ(policy->counters().delivered, 1);
}

TEST_F(Confirming, WaitsUntilADeadLetterIsCommitted) {
    start(OnError::dead_letter);
    push("a");
    reject(1);
    EXPECT_TRUE(policy->holds_back_slot());
    is_store_down = true;
    EXPECT_THROW(policy->store_dead_letters(), std::runtime_error);
    EXPECT_TRUE(policy->holds_back_slot());
    is_store_down = false;
    policy->store_dead_letters();
    EXPECT_EQ(letters.size(), 1);
    EXPECT_FALSE(policy->holds_back_slot());
    EXPECT_EQ(settled_lsn(), 1);
}

TEST_F(Confirming, WaitsUntilADeadLetterIsForwarded) {
    settings.policy.dead_letter_topic = "dead.{event_type}";
    start(OnError::dead_letter);
    push("a", {.payload = "bad"});
    policy->store_dead_letters();
    EXPECT_TRUE(letters.at(0).is_to_forward);
    EXPECT_TRUE(policy->holds_back_slot());
}

TEST_F(Confirming, TakesTheLastAnswersWhenTheRelayEnds) {
    start(OnError::dead_letter);
    for (const char* id : {"a", "b", "c"})
        push(id);
    on_wait = [&] {
        frames::write(answers, frames::Delivered{1, 1});
        frames::write(answers, frames::Rejected{2, "refused", ""});
        is_sender_alive = false;
    };
    policy->finish();
    EXPECT_EQ(settled_lsn(), 2);
    EXPECT_EQ(letters.at(0).id, "b");
    EXPECT_FALSE(is_settled(3));
}

TEST_F(OnErrorRetry, HoldsARejectedEventUntilTheSinkTakesIt) {
    start();
    push("a");
    EXPECT_TRUE(sent.at(0).is_held_if_rejected);
    reject(1);
    reject(1);
    EXPECT_EQ(state, RelayState::blocked);
    EXPECT_EQ(named_id, "a");
    EXPECT_EQ(trouble, "refused");
    EXPECT_EQ(settled_lsn(), 0);
    deliver(1);
    EXPECT_EQ(state, RelayState::streaming);
    EXPECT_EQ(settled_lsn(), 1);
    EXPECT_THAT(log_lines,
                ElementsAre(HasSubstr("is blocked by event \"a\""), HasSubstr("is delivering again")));
}

TEST_F(OnErrorRetry, NeverTakesAnEventThatCannotBeWritten) {
    start();
    EXPECT_EQ(push("a", {.payload = "bad"}), std::nullopt);
    EXPECT_EQ(state, RelayState::blocked);
    EXPECT_EQ(trouble, "not JSON");
    EXPECT_THAT(sent, IsEmpty());
    EXPECT_FALSE(is_settled(1));
}

TEST_F(OnErrorSkip, CountsEachEventAndLogsFew) {
    start(OnError::skip);
    push("a");
    reject(1);
    EXPECT_EQ(push("b", {.payload = "bad"}), 0);
    policy->store_dead_letters();
    EXPECT_THAT(letters, IsEmpty());
    EXPECT_EQ(policy->counters().skipped, 2);
    EXPECT_EQ(settled_lsn(), 2);
    EXPECT_THAT(log_lines, ElementsAre(HasSubstr("skipped event \"a\": refused")));
}

TEST_F(OnErrorSkip, IsOngoingUntilALaterEventOfTheTypeIsDelivered) {
    start(OnError::skip);
    push("earlier", {.type = "invoice.created"});
    push("bad", {.payload = "bad", .type = "invoice.created"});
    EXPECT_TRUE(policy->holds_back_slot());
    const std::uint64_t other = push("other", {.type = "invoice.changed"}).value();
    deliver(1);
    deliver(other);
    policy->finish();
    EXPECT_TRUE(last_bad_events.at(OnError::skip).is_ongoing);

    start(OnError::skip);
    deliver(push("later", {.type = "invoice.created"}).value());
    policy->store_dead_letters();
    EXPECT_FALSE(last_bad_events.at(OnError::skip).is_ongoing);
    EXPECT_EQ(last_bad_events.at(OnError::skip).cause, "not JSON");
}

TEST_F(OnErrorDeadLetter, KeepsTheWholeEventAndTheBrokersWords) {
    start(OnError::dead_letter);
    push("a", {.payload = "[1]"});
    reject(1);
    policy->store_dead_letters();
    ASSERT_EQ(letters.size(), 1);
    EXPECT_EQ(letters[0].payload, "[1]");
    EXPECT_EQ(letters[0].cause, "refused");
    EXPECT_EQ(letters[0].detail, "its words");
    EXPECT_FALSE(letters[0].is_to_forward);
    EXPECT_EQ(policy->counters().dead_lettered, 1);
}

TEST_F(OnErrorDeadLetter, CommitsAFloodInBatchesAndInOrder) {
    start(OnError::dead_letter);
    for (int i = 0; i < 501; ++i)
        push(std::to_string(i), {.payload = "bad"});
    EXPECT_TRUE(policy->dead_letters().has_batch());
    policy->store_dead_letters();
    EXPECT_EQ(letter_commits, 2);
    ASSERT_EQ(letters.size(), 501);
    for (int i = 0; i < 501; ++i)
        EXPECT_EQ(letters[i].id, std::to_string(i));
}

TEST_F(OnErrorDeadLetter, CanBeOverriddenByATable) {
    settings.table_policies[2].on_error = OnError::skip;
    start(OnError::dead_letter);
    push("a", {.payload = "bad", .outbox = 1});
    push("b", {.payload = "bad", .outbox = 2});
    policy->store_dead_letters();
    ASSERT_EQ(letters.size(), 1);
    EXPECT_EQ(letters[0].id, "a");
    EXPECT_EQ(policy->counters().skipped, 1);
}

TEST_F(OnErrorDeadLetter, ARedriveThatFailsStaysALetterUnderAnyPolicy) {
    settings.policy.dead_letter_topic = "dead";
    start(OnError::retry);
    reject(push("a", {.origin = Origin::redrive}).value());
    policy->store_dead_letters();
    EXPECT_TRUE(sent.at(0).is_resent);
    EXPECT_FALSE(letters.at(0).is_to_forward);
    EXPECT_EQ(policy->counters().dead_lettered, 0);
    EXPECT_EQ(state, RelayState::streaming);
}

TEST_F(OnErrorDeadLetter, ARefusedForwardIsReportedOnceAndMakesNoSecondLetter) {
    settings.policy.dead_letter_topic = "dead.{event_type}";
    start(OnError::dead_letter);
    reject(push("a", {.origin = Origin::forward}).value());
    EXPECT_EQ(sent.at(0).topic, "dead.order");
    EXPECT_TRUE(policy->take_refusal(1));
    EXPECT_FALSE(policy->take_refusal(1));
    EXPECT_FALSE(policy->holds_back_slot());
}

TEST_F(SkipEvent, DeadLettersOnlyTheFirstEventWithTheId) {
    settings.skip_id = "a";
    settings.skip_reason = "it blocked";
    start();
    EXPECT_EQ(push("a"), 0);
    EXPECT_EQ(push("a"), 1);
    policy->store_dead_letters();
    ASSERT_EQ(letters.size(), 1);
    EXPECT_EQ(letters[0].cause, "it blocked");
}

TEST_F(SkipEvent, IsWithdrawnIfTheEventWentThroughAfterAll) {
    start();
    push("a");
    reject(1);
    deliver(1);
    policy->finish();
    EXPECT_THAT(withdrawn_skips, ElementsAre("a"));
}

TEST_F(LostSender, TheNextGetsJustWhatIsUnansweredInOrder) {
    start();
    for (const char* id : {"a", "b", "c"})
        push(id);
    is_sender_alive = false;
    deliver(2);
    EXPECT_EQ(state, RelayState::retrying);
    EXPECT_EQ(trouble, "the sender process ended unexpectedly");
    push("d");
    EXPECT_EQ(senders_launched, 1);

    pass(50ms);
    EXPECT_THAT(sent_ids(), ElementsAre("a", "c", "d"));
    EXPECT_EQ(sent[1].number, 3);
    EXPECT_EQ(settled_lsn(), 0);
    deliver(1, 4);
    EXPECT_EQ(state, RelayState::streaming);
    EXPECT_EQ(policy->counters().delivered, 4);
}

TEST_F(LostSender, OneThatKeepsDyingIsStartedEverMoreSlowly) {
    start();
    push("a");
    for (const Milliseconds delay : {50ms, 100ms, 200ms}) {
        const int before = senders_launched;
        is_sender_alive = false;
        pass(0ms);
        pass(delay - 1ms);
        EXPECT_EQ(senders_launched, before);
        pass(1ms);
        EXPECT_EQ(senders_launched, before + 1);
    }
}

TEST_F(LostSender, SilenceCountsOnlyWhileAnswersAreOwedAndNoHeartbeatComes) {
    start();
    pass(10min);
    push("a");
    pass(29s);
    EXPECT_EQ(trouble, "the sink has not answered since then");
    answer(frames::Type::heartbeat);
    pass(29s);
    EXPECT_EQ(trouble, "the sink has not answered since then");
    pass(2s);
    EXPECT_EQ(trouble, "the sender process stopped responding");
    pass(50ms);
    EXPECT_EQ(senders_launched, 2);
    EXPECT_THAT(sent_ids(), ElementsAre("a"));
}

TEST_F(FullWindow, TakesNoEventUntilAnAnswerMakesRoom) {
    start();
    for (const char* id : {"a", "b", "c", "d"})
        push(id, {.payload = large});
    EXPECT_EQ(push("e"), std::nullopt);
    EXPECT_EQ(sent.size(), 4);
    on_wait = [&] { frames::write(answers, frames::Delivered{1, 1}); };
    EXPECT_EQ(push("e"), 5);
}

TEST_F(FullWindow, DoesNotGrowInAnOutage) {
    start();
    for (const char* key : {"a", "b", "c", "d"})
        push(key, {.key = key, .payload = large});
    fail(1);
    pass(3s);
    EXPECT_EQ(push("e"), std::nullopt);
}

// The events of one key fill the window, behind one that keeps failing.
class FailingKey : public DeliveryRig {
protected:
    void SetUp() override {
        start();
        for (const char* id : {"a", "b", "c", "d"})
            push(id, {.key = "stuck", .payload = large});
        fail(1);
    }
};

TEST_F(FailingKey, IsNamedAndLetsOtherKeysPassAfterAWhile) {
    EXPECT_EQ(state, RelayState::retrying);
    EXPECT_EQ(named_id, "a");
    EXPECT_EQ(push("e"), std::nullopt);
    pass(2s);
    deliver(push("e").value());
    EXPECT_TRUE(is_settled(5));
    EXPECT_EQ(settled_lsn(), 0);
}

TEST_F(FailingKey, ItsLaterEventsStayInTheWalForTheNextRelay) {
    pass(2s);
    push("left", {.key = "stuck"});
    deliver(push("other").value());
    EXPECT_THAT(sent_ids(), ElementsAre("a", "b", "c", "d", "other"));
    EXPECT_THROW(deliver(1, 4), Restart);
    EXPECT_EQ(settled_lsn(), 4);
    EXPECT_FALSE(is_settled(5));
    EXPECT_TRUE(is_settled(6));
}

TEST_F(FailingKey, AScanWaitsForItSinceItsRowsAreNotInTheWal) {
    pass(2s);
    EXPECT_EQ(push("e", {.key = "stuck", .origin = Origin::table}), std::nullopt);
    deliver(1, 4);
    EXPECT_EQ(push("e", {.key = "stuck", .origin = Origin::table}), 5);
}

TEST_F(FailingKey, ATruncateDoesNotPassAnEventThatStayedInTheWal) {
    pass(2s);
    push("left", {.key = "stuck", .outbox = 2});
    EXPECT_EQ(push("t", {.op = Op::truncate, .outbox = 2}), std::nullopt);
    EXPECT_EQ(sent.size(), 4);
}

TEST_F(Truncates, WaitForTheEarlierEventsOfTheirOutboxAlone) {
    start();
    push("other", {.outbox = 2});
    push("a");
    EXPECT_EQ(push("t", {.op = Op::truncate}), std::nullopt);
    deliver(2);
    EXPECT_EQ(push("t", {.op = Op::truncate}), 3);
}

TEST_F(Truncates, HoldUpTheLaterEventsOfTheirOutboxAlone) {
    start();
    push("t", {.op = Op::truncate});
    EXPECT_EQ(push("other", {.outbox = 2}), 2);
    EXPECT_EQ(push("a"), std::nullopt);
    deliver(1);
    EXPECT_EQ(push("a"), 3);
}

TEST_F(Descriptions, AreAwaitedAndAChangeRestartsTheRelay) {
    settings.sink_kind = settings.format = "nakadi";
    start();
    EXPECT_EQ(push("a"), std::nullopt);
    is_sender_alive = false;
    pass(0ms);
    pass(50ms);
    EXPECT_THAT(topics_to_describe, ElementsAre("order"));
    answer(frames::Description{"order", R"({"category":"business"})"});
    EXPECT_EQ(push("a"), 1);
    EXPECT_THROW(answer(frames::Description{"order", R"({"category":"data"})"}), Restart);
}

} // namespace
} // namespace outbox::delivery_test
