#include "bgworker/sender/sinks/sqs_replies.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "common/ascii.hpp"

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

// SQS calls some of these the sender's fault, but no other event would fare better.
bool is_about_the_queue(std::string_view code) {
    return is_about_credentials(code) ||
           starts_with_any(code,
                           {"Throttl", "RequestThrottled", "OverLimit", "Kms", "KMS", "AccessDenied",
                            "QueueDoesNotExist", "NonExistentQueue", "InvalidAddress", "InvalidSecurity",
                            "UnsupportedOperation", "MissingParameter", "Internal", "ServiceUnavailable"});
}

bool is_about_an_entry(std::string_view code, std::string_view message) {
    // This code also covers the request's own parameters, so only its message tells.
    if (code.starts_with("InvalidParameterValue"))
        return message.find("must be shorter than") != std::string_view::npos ||
               message.find("ttribute") != std::string_view::npos;
    return starts_with_any(code,
                           {"InvalidMessageContents", "BatchRequestTooLong", "TooManyEntriesInBatchRequest"});
}

Outcome classify_error(const HttpReply& reply) {
    const Json error = parse_body(reply);
    const std::string code = error_code(text_member(error, "__type"));
    const std::string_view message = text_member(error, error.contains("message") ? "message" : "Message");
    if (reply.status == http_status::content_too_large || is_about_an_entry(code, message))
        return Outcome::split(outage(peer, reply, code).cause, excerpt(message));
    return outage(peer, reply,
                  is_about_credentials(code) ? code + "; check the credentials and the clock" : code);
}

Outcome classify_failed_entry(const Json& entry) {
    const std::string code = error_code(text_member(entry, "Code"));
    const std::string suffix = code.empty() ? "" : ": " + code;
    if (member(entry, "SenderFault") == true && !is_about_the_queue(code))
        return Outcome::rejected("SQS rejected the event" + suffix, excerpt(text_member(entry, "Message")));
    return Outcome::retry("SQS could not store every event" + suffix);
}

const Json* find_entry(const Json& entries, const std::string& id) {
    if (entries.is_array())
        for (const Json& entry : entries)
            if (text_member(entry, "Id") == id)
                return &entry;
    return nullptr;
}

} // namespace

std::vector<Outcome> classify(std::size_t count, const HttpReply& reply) {
    if (reply.status != http_status::ok)
        return {classify_error(reply)};
    const Json result = parse_body(reply);
    std::vector<Outcome> outcomes;
    for (std::size_t i = 0; i < count; ++i) {
        const std::string id = std::to_string(i);
        if (const Json* failed = find_entry(member(result, "Failed"), id))
            outcomes.push_back(classify_failed_entry(*failed));
        else if (find_entry(member(result, "Successful"), id) != nullptr)
            outcomes.push_back(Outcome::delivered());
        else
            outcomes.push_back(outage(peer, reply, "the reply does not account for every event"));
    }
    return outcomes;
}

} // namespace outbox::sqs
