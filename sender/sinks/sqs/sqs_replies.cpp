#include "sender/sinks/sqs/sqs_replies.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "common/ascii.hpp"
#include "sender/sinks/request_sink.hpp"
#include "sender/sinks/sqs/sqs_entries.hpp"

namespace outbox::sqs {
namespace {

using Json = nlohmann::json;

constexpr std::string_view peer = "SQS";

bool starts_with_any(std::string_view code, std::initializer_list<std::string_view> starts) {
    return std::ranges::any_of(starts, [&](std::string_view start) { return code.starts_with(start); });
}

// Without its namespace, and empty unless it is a plain word: it goes into causes.
std::string error_code(std::string_view type) {
    constexpr std::size_t longest = 64;
    constexpr std::string_view legacy_namespace = "AWS.SimpleQueueService.";
    type.remove_prefix(type.rfind('#') + 1);
    if (type.starts_with(legacy_namespace))
        type.remove_prefix(legacy_namespace.size());
    const auto fits = [](char byte) { return ascii::is_letter(byte) || byte == '.'; };
    return type.size() <= longest && std::ranges::all_of(type, fits) ? std::string(type) : std::string();
}

bool is_about_credentials(std::string_view code) {
    return starts_with_any(code, {"RequestExpired", "SignatureDoesNotMatch", "InvalidSignature",
                                  "ExpiredToken", "InvalidClientTokenId", "UnrecognizedClient"});
}

// No event would fare better, whichever queue it is for.
bool is_about_all_requests(std::string_view code) {
    return is_about_credentials(code) ||
           starts_with_any(code, {"Throttl", "RequestThrottled", "KmsThrottled", "ServiceUnavailable"});
}

bool mentions_any(std::string_view message, std::initializer_list<std::string_view> words) {
    return std::ranges::any_of(
        words, [&](std::string_view word) { return message.find(word) != std::string_view::npos; });
}

bool is_about_the_batch(std::string_view code) {
    return starts_with_any(code, {"BatchRequestTooLong", "TooManyEntriesInBatchRequest"});
}

bool is_about_an_entry(std::string_view code, std::string_view message) {
    // This code also covers the request's own parameters, so only its message tells.
    if (code.starts_with("InvalidParameterValue"))
        return mentions_any(message, {"must be shorter than", "ttribute"});
    return code.starts_with("InvalidMessageContents");
}

// SQS also calls it the sender's fault when the queue's settings, its key or its policy refuse an entry. So
// only the codes that are known to concern an entry's content reject it.
Outcome classify_failed_entry(const Json& entry) {
    const std::string code = error_code(text_member(entry, "Code"));
    const std::string suffix = code.empty() ? "" : ": " + code;
    const std::string_view message = text_member(entry, "Message");
    if (member(entry, "SenderFault") == true) {
        if (is_about_the_batch(code))
            return Outcome::split("SQS rejected the event" + suffix, excerpt(message));
        if (starts_with_any(code, {"InvalidMessageContents", "InvalidParameterValue", "InvalidAttribute"}) &&
            !mentions_any(message, {"queue type", "ContentBasedDeduplication"}))
            return Outcome::rejected("SQS rejected the event" + suffix, excerpt(message));
    }
    return (is_about_all_requests(code) ? Outcome::retry
                                        : Outcome::failed)("SQS could not store every event" + suffix, {});
}

// SQS answers with the MD5 of the body that it received. Where OpenSSL has no MD5, any digest passes.
bool is_receipt_for(const Json& entry, const Message& message) {
    const std::string_view given = text_member(entry, "MD5OfMessageBody");
    Buffer scratch;
    const std::optional<std::string> digest = md5_hex(body_of(message, scratch));
    return digest ? ascii::equals_ignoring_case(given, *digest) : !given.empty();
}

const Json* find_entry(const Json& entries, const std::string& id) {
    if (entries.is_array())
        for (const Json& entry : entries)
            if (text_member(entry, "Id") == id)
                return &entry;
    return nullptr;
}

} // namespace

Outcome classify_error(const HttpReply& reply) {
    const Json error = parse_body(reply);
    const std::string code = error_code(text_member(error, "__type"));
    const std::string_view message = text_member(error, error.contains("message") ? "message" : "Message");
    if (reply.status == http_status::content_too_large ||
        (reply.status == http_status::bad_request &&
         (is_about_the_batch(code) || is_about_an_entry(code, message))))
        return Outcome::split(outage(peer, reply, code).cause, excerpt(message));
    Outcome failure = outage(
        peer, reply, is_about_credentials(code) ? code + "; check the credentials and the clock" : code);
    failure.may_be_specific = failure.may_be_specific && !is_about_all_requests(code);
    return failure;
}

std::vector<Outcome> classify(const Batch& batch, const HttpReply& reply) {
    if (reply.status != http_status::ok)
        return {classify_error(reply)};
    const Json result = parse_body(reply);
    std::vector<Outcome> outcomes;
    for (std::size_t i = 0; i < batch.messages.size(); ++i) {
        const std::string id = std::to_string(i);
        if (const Json* failed = find_entry(member(result, "Failed"), id))
            outcomes.push_back(classify_failed_entry(*failed));
        else if (const Json* stored = find_entry(member(result, "Successful"), id))
            outcomes.push_back(is_receipt_for(*stored, *batch.messages[i])
                                   ? Outcome::delivered()
                                   : outage(peer, reply, "its MD5 of an event is not that of what was sent"));
        else
            outcomes.push_back(outage(peer, reply, "the reply does not account for every event"));
    }
    return outcomes;
}

std::string judge_test(const HttpReply& reply) {
    if (reply.is_success() && member(parse_body(reply), "Attributes").is_object())
        return "SQS answered, and has the queue";
    if (reply.is_success())
        throw test_failure(outage(peer, reply, "the reply is not what SQS sends").cause);
    const std::string cause = classify_error(reply).cause;
    // Sending needs no more than sqs:SendMessage.
    if (cause.find("AccessDenied") == std::string::npos)
        throw test_failure(cause);
    return "SQS answered, but the credentials lack sqs:GetQueueAttributes, so the queue was not checked";
}

} // namespace outbox::sqs
