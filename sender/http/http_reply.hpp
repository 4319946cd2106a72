#pragma once

#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "sender/clock.hpp"
#include "sender/sinks/sink.hpp"

namespace outbox {

namespace http_status {
inline constexpr int ok = 200;
inline constexpr int multi_status = 207;
inline constexpr int bad_request = 400;
inline constexpr int unauthorized = 401;
inline constexpr int forbidden = 403;
inline constexpr int not_found = 404;
inline constexpr int content_too_large = 413;
inline constexpr int unprocessable = 422;
inline constexpr int too_many_requests = 429;
inline constexpr int unavailable = 503;
} // namespace http_status

struct HttpReply {
    int status = 0;           // 0 if there was no reply
    std::string failure = {}; // why there was none; fit to be the cause of an outage
    std::string body = {};
    bool truncated = false;
    Duration retry_after = {};
    bool was_sent = false; // the request left, although no reply may have come

    bool is_success() const { return status / 100 == 2; }
};

// "<peer> answered HTTP <status>", or why it did not. Quotes nothing that the peer said.
std::string reply_summary(std::string_view peer, const HttpReply& reply);
// A retry that honours Retry-After, and may be specific unless the reply is plainly about all requests.
// `meaning` says what the reply means, if that is known.
Outcome outage(std::string_view peer, const HttpReply& reply, std::string_view meaning = {});

// The start of a peer's words, as text that the database can store.
std::string excerpt(std::string_view words);

// Null unless the body is JSON.
nlohmann::json parse_body(const HttpReply& reply);
// Null, or empty, unless `object` is one and has such a member.
const nlohmann::json& member(const nlohmann::json& object, std::string_view name);
std::string_view text_member(const nlohmann::json& object, std::string_view name);

} // namespace outbox
