#include "sender/http/http_headers.hpp"

#include <algorithm>
#include <initializer_list>

#include "common/ascii.hpp"
#include "common/percent_encoding.hpp"
#include "sender/config/options.hpp"

namespace outbox {
namespace {

// A pattern that ends in a hyphen is a prefix. Gateways in the manner of CGI read "_" as "-".
bool matches(std::string_view name, std::initializer_list<std::string_view> patterns) {
    const auto folded = [](char byte) { return byte == '_' ? '-' : ascii::to_lower(byte); };
    return std::ranges::any_of(patterns, [&](std::string_view pattern) {
        return std::ranges::equal(pattern.ends_with('-') ? name.substr(0, pattern.size()) : name, pattern, {},
                                  folded);
    });
}

} // namespace

bool is_header_name(std::string_view name) {
    constexpr std::string_view punctuation = "!#$%&'*+-.^_`|~";
    return !name.empty() && std::ranges::all_of(name, [&](char byte) {
        return ascii::is_alphanumeric(byte) || punctuation.find(byte) != std::string_view::npos;
    });
}

bool is_protocol_header(std::string_view name) {
    return matches(name, {"host", "connection", "content-encoding", "content-length", "content-type",
                          "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade",
                          "webhook-id", "webhook-signature", "webhook-timestamp", "outbox-key"});
}

bool is_reserved_header(std::string_view name) {
    return is_protocol_header(name) || matches(name, {"accept",
                                                      "accept-",
                                                      "authorization",
                                                      "content-",
                                                      "cookie",
                                                      "forwarded",
                                                      "if-",
                                                      "origin",
                                                      "outbox-",
                                                      "proxy",
                                                      "proxy-",
                                                      "range",
                                                      "user-agent",
                                                      "via",
                                                      "webhook-",
                                                      "x-forwarded-",
                                                      "x-http-method",
                                                      "x-http-method-override",
                                                      "x-method-override",
                                                      "x-original-url",
                                                      "x-real-ip",
                                                      "x-rewrite-url"});
}

std::string safe_header_name(std::string_view name) {
    return is_header_name(name) ? std::string(name) : percent_encoded(name, Unescaped::uri_component);
}

std::string safe_header_value(std::string_view value) {
    const bool survives =
        !value.starts_with(' ') && !value.ends_with(' ') &&
        std::ranges::all_of(value, [](char byte) { return byte == ' ' || ascii::is_visible(byte); });
    return survives ? std::string(value) : percent_encoded(value, Unescaped::header_value);
}

const std::string& header_secret(std::string_view option, Secret& secret) {
    const std::string& value = secret.value();
    if (std::ranges::any_of(value, ascii::is_control))
        throw invalid_option(option, "contains a line break or another control character");
    return value;
}

} // namespace outbox
