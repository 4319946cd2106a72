#include <gtest/gtest.h>

#include "sender/sinks/http/webhook_signature.hpp"
#include "sender/sinks/nakadi/nakadi_replies.hpp"
#include "sender/sinks/sqs/sqs_replies.hpp"

namespace outbox {
namespace {

using Kind = Outcome::Kind;

const Message empty_message;
const Batch two_messages{.topic = "queue", .messages = {&empty_message, &empty_message}};

Outcome sqs_error(int status, const std::string& code) {
    const std::string body = R"({"__type":"com.amazonaws.sqs#)" + code + R"(","message":"private"})";
    return sqs::classify(two_messages, {.status = status, .body = body}).at(0);
}

TEST(SqsReplies, OutagesAreToldByCodeNotStatus) {
    for (const char* code :
         {"ThrottlingException", "KmsThrottled", "RequestThrottled", "QueueDoesNotExist", "InvalidAddress",
          "InvalidSecurity", "UnsupportedOperation", "KmsAccessDenied", "KmsDisabled",
          "AccessDeniedException", "EmptyBatchRequest", "BatchEntryIdsNotDistinct", "InvalidBatchEntryId",
          "InvalidParameterValue", "SomethingNew"}) {
        for (const int status : {400, 403, 500, 502, 503, 504}) {
            const Outcome outcome = sqs_error(status, code);
            EXPECT_EQ(outcome.kind, Kind::retry) << code;
            EXPECT_EQ(outcome.cause, "SQS answered HTTP " + std::to_string(status) + ": " + code);
        }
    }
}

TEST(SqsReplies, BadSignaturesPointAtCredentialsAndClock) {
    for (const char* code :
         {"RequestExpired", "SignatureDoesNotMatch", "InvalidSignatureException", "ExpiredToken"}) {
        EXPECT_EQ(sqs_error(400, code).kind, Kind::retry) << code;
        EXPECT_TRUE(sqs_error(400, code).cause.ends_with("check the credentials and the clock")) << code;
    }
}

TEST(SqsReplies, WhatAnEntryMayHaveCausedIsNarrowedDown) {
    for (const char* code : {"BatchRequestTooLong", "AWS.SimpleQueueService.BatchRequestTooLong",
                             "TooManyEntriesInBatchRequest", "InvalidMessageContents"}) {
        EXPECT_EQ(sqs_error(400, code).kind, Kind::split) << code;
        EXPECT_EQ(sqs_error(400, code).detail, "private");
    }
}

TEST(SqsReplies, OnlyAPlainCodeReachesTheCause) {
    EXPECT_EQ(sqs_error(400, "card 4111").cause, "SQS answered HTTP 400");
}

TEST(SqsReplies, AnEntryThatIsNotMentionedIsSentAgain) {
    const auto outcomes = sqs::classify(two_messages, {.status = 200, .body = R"({"Successful":[{"Id":"7"},
            {"Id":"1","MD5OfMessageBody":"d41d8cd98f00b204e9800998ecf8427e"}]})"});
    ASSERT_EQ(outcomes.size(), 2U);
    EXPECT_EQ(outcomes[0].kind, Kind::retry);
    EXPECT_EQ(outcomes[1].kind, Kind::delivered);
}

TEST(NakadiReplies, ItemsTooLongToReadNarrowTheBatchDown) {
    EXPECT_EQ(
        nakadi::classify("a", 9, {.status = 422, .body = R"([{"detail":")", .truncated = true}).at(0).kind,
        Kind::split);
}

TEST(NakadiReplies, AFailureToPublishIsNeverTheEventsFault) {
    const std::string items = R"([{"publishing_status":"failed","step":"publishing"}])";
    for (const int status : {207, 422})
        EXPECT_EQ(nakadi::classify("a", 1, {.status = status, .body = items}).at(0).kind, Kind::retry);
}

TEST(NakadiReplies, EndlessNestingIsUnreadable) {
    EXPECT_EQ(nakadi::classify("a", 1, {.status = 207, .body = std::string(4000000, '[')}).at(0).kind,
              Kind::retry);
}

TEST(Excerpt, EndsBetweenCharacters) {
    EXPECT_EQ(excerpt(std::string(1997, 'x') + "é€"), std::string(1997, 'x') + "é");
}

TEST(WebhookSignature, EqualsThatOfThePythonSdk) {
    EXPECT_EQ(webhook_signature("whsec_a2V5", "id", "1700000000", "{}"),
              "v1,/Hqug/JsMUvI3mrKxx95W1oU9WZJN5/KNqtUvtF4fLc=");
}

TEST(NakadiReplies, AGatewaysAnswerNeitherStoresNorBlamesAnEvent) {
    for (const char* body : {"OK", R"({"error":"no route"})", "<html>"})
        EXPECT_EQ(nakadi::classify("a", 1, {.status = 200, .body = body}).at(0).kind, Kind::retry) << body;
    for (const char* body : {"", "<html>The SSL certificate error</html>", R"({"error":"invalid_request"})",
                             R"({"title":"No","status":401})"})
        EXPECT_EQ(nakadi::classify("a", 1, {.status = 400, .body = body}).at(0).kind, Kind::retry) << body;
}

} // namespace
} // namespace outbox
