#include "sender/http/http_reply.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "common/text.hpp"

namespace outbox {

std::string reply_summary(std::string_view peer, const HttpReply& reply) {
    if (reply.status == 0)
        return reply.failure;
    return std::string(peer) + " answered HTTP " + std::to_string(reply.status);
}

Outcome outage(std::string_view peer, const HttpReply& reply, std::string_view meaning) {
    if (meaning.empty() && reply.status / 100 == 3)
        meaning = "redirects are not followed";
    if (meaning.empty() && reply.status == http_status::unauthorized)
        meaning = "the credentials are missing or not valid";
    std::string cause = reply_summary(peer, reply);
    if (!meaning.empty())
        cause.append(": ").append(meaning);
    const bool is_general = reply.status == 0 ? !reply.was_sent
                                              : reply.status == http_status::unauthorized ||
                                                    reply.status == http_status::too_many_requests ||
                                                    reply.status == http_status::unavailable;
    return (is_general ? Outcome::retry : Outcome::failed)(std::move(cause), reply.retry_after);
}

std::string excerpt(std::string_view words) {
    constexpr std::size_t longest = 2000;
    std::size_t end = std::min(words.size(), longest);
    while (end > 0 && end < words.size() && (words[end] & 0xC0) == 0x80)
        --end;
    std::string text(words.substr(0, end));
    const bool readable = is_utf8(text);
    std::ranges::replace_if(
        text, [&](char byte) { return byte == '\0' || (!readable && (byte & 0x80) != 0); }, '?');
    return text;
}

nlohmann::json parse_body(const HttpReply& reply) {
    try {
        json::validate(reply.body); // bounds the nesting, and with it the memory
    } catch (const BadEvent&) {
        return nullptr;
    }
    nlohmann::json body = nlohmann::json::parse(reply.body, nullptr, false);
    if (body.is_discarded())
        return nullptr;
    return body;
}

const nlohmann::json& member(const nlohmann::json& object, std::string_view name) {
    static const nlohmann::json absent;
    const auto found = object.find(std::string(name));
    return found == object.end() ? absent : *found;
}

std::string_view text_member(const nlohmann::json& object, std::string_view name) {
    const nlohmann::json& value = member(object, name);
    return value.is_string() ? std::string_view(value.get_ref<const std::string&>()) : std::string_view();
}

} // namespace outbox
