#include "sender/http/http_credentials.hpp"

#include <algorithm>
#include <charconv>

#include <nlohmann/json.hpp>

#include "common/ascii.hpp"
#include "common/percent_encoding.hpp"
#include "common/spelling.hpp"
#include "sender/http/http_headers.hpp"
#include "sender/http/http_url.hpp"

namespace outbox {
namespace {

constexpr std::string_view token_endpoint = "the OAuth2 token endpoint";

std::string form_encoded(std::string_view text) {
    return percent_encoded(text, Unescaped::uri_component);
}

Secret grant_secret(const Options& options, std::string_view name) {
    std::optional<Secret> secret = options.secret(name);
    if (!secret)
        throw invalid_option(name, "is required with \"oauth2_token_url\"");
    return *secret;
}

std::string grant_parameters(const Options& options) {
    std::string form = "grant_type=client_credentials";
    for (const std::string name : {"scope", "audience", "resource"})
        if (options.has("oauth2_" + name))
            form += "&" + name + "=" + form_encoded(options.text("oauth2_" + name));
    return form;
}

void check_custom_header(const std::string& name, Secret& value) {
    if (!is_header_name(name))
        throw invalid_option("headers", "has the name " + in_quotes(name) + ", which is not valid in HTTP");
    if (is_protocol_header(name))
        throw invalid_option("headers", "cannot set " + in_quotes(name), "The sink sets that header itself.");
    if (value.is_literal())
        header_secret("headers." + name, value);
}

// Nine tenths of it, so that no request sets out with a token about to expire.
Duration usable_lifetime(const nlohmann::json& expires_in) {
    constexpr double unstated_seconds = 300;
    constexpr double longest_seconds = 86400;
    double seconds = unstated_seconds;
    if (expires_in.is_number()) {
        seconds = expires_in.get<double>();
    } else if (expires_in.is_string()) {
        const auto& digits = expires_in.get_ref<const std::string&>();
        int number = 0;
        if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec == std::errc())
            seconds = number;
    }
    return Duration(static_cast<Duration::rep>(std::clamp(seconds, 0.0, longest_seconds) * 900));
}

} // namespace

OptionTable HttpCredentials::option_table() {
    return {{.name = "headers", .type = OptionType::secret_map},
            {.name = "token", .type = OptionType::secret},
            {.name = "oauth2_token_url", .type = OptionType::url},
            {.name = "oauth2_client_id", .type = OptionType::secret},
            {.name = "oauth2_client_secret", .type = OptionType::secret},
            {.name = "oauth2_scope"},
            {.name = "oauth2_audience"},
            {.name = "oauth2_resource"},
            {.name = "oauth2_client_auth", .choices = {"basic", "body"}}};
}

HttpCredentials::HttpCredentials(const Options& options)
    : headers_(options.secret_map("headers")), token_(options.secret("token")) {
    for (auto& [name, value] : headers_)
        check_custom_header(name, value);
    if (token_ && token_->is_literal())
        header_secret("token", *token_);

    if (options.has("oauth2_token_url"))
        grant_ = Grant{HttpUrl(options, "oauth2_token_url").text(), grant_secret(options, "oauth2_client_id"),
                       grant_secret(options, "oauth2_client_secret"), grant_parameters(options),
                       options.text("oauth2_client_auth") == "body"};
    for (const Option& option : option_table())
        if (!grant_ && option.name.starts_with("oauth2_") && options.has(option.name))
            throw invalid_option("oauth2_token_url", "is required with " + in_quotes(option.name));

    if (int{token_.has_value()} + int{grant_.has_value()} + int{sets_header("authorization")} > 1)
        throw Error(sqlstate::invalid_parameter_value, "more than one option sets the Authorization header",
                    R"(Keep one of "token", "oauth2_token_url" and "headers".)");
}

bool HttpCredentials::sets_header(std::string_view name) const {
    return std::ranges::any_of(
        headers_, [&](const auto& header) { return ascii::equals_ignoring_case(header.first, name); });
}

void HttpCredentials::start(HttpClient& client, HttpRequest request, HttpClient::Done done) {
    Waiting waiting{std::move(request), std::move(done)};
    if (!grant_ || Clock::now() < renew_at_) {
        send(client, std::move(waiting));
        return;
    }
    waiting_.push_back(std::move(waiting));
    if (waiting_.size() == 1)
        fetch_token(client);
}

void HttpCredentials::send(HttpClient& client, Waiting waiting) {
    try {
        add_to(waiting.request);
    } catch (const Error& error) {
        waiting.done({.failure = error.what()});
        return;
    }
    client.start(std::move(waiting.request), [this, done = std::move(waiting.done)](const HttpReply& reply) {
        if (reply.status == http_status::unauthorized)
            expire();
        done(reply);
    });
}

void HttpCredentials::add_to(HttpRequest& request) {
    for (auto& [name, value] : headers_)
        request.headers.emplace_back(name,
                                     request.secrets.emplace_back(header_secret("headers." + name, value)));
    if (token_ || grant_) {
        const std::string& token = token_ ? header_secret("token", *token_) : granted_token_;
        request.headers.emplace_back("Authorization", "Bearer " + token);
        request.secrets.push_back(token);
    }
}

void HttpCredentials::expire() {
    for (auto& header : headers_)
        header.second.expire();
    if (token_)
        token_->expire();
    renew_at_ = Instant::min();
}

void HttpCredentials::fetch_token(HttpClient& client) {
    HttpRequest request;
    try {
        request = token_request();
    } catch (const Error& error) {
        fail_waiting({.failure = error.what()});
        return;
    }
    client.start(std::move(request), [this, &client](const HttpReply& reply) {
        if (std::string failure = take_token(reply); !failure.empty()) {
            fail_waiting({.failure = std::move(failure), .retry_after = reply.retry_after});
            return;
        }
        for (Waiting& waiting : std::exchange(waiting_, {}))
            send(client, std::move(waiting));
    });
}

HttpRequest HttpCredentials::token_request() {
    // Grants are rare, so each may as well have the newest secrets.
    grant_->client_id.expire();
    grant_->client_secret.expire();
    // RFC 6749 has them form-encoded in Basic authentication too.
    const std::string id = form_encoded(grant_->client_id.value());
    const std::string secret = form_encoded(grant_->client_secret.value());

    std::string form = grant_->parameters;
    if (grant_->in_body)
        form += "&client_id=" + id + "&client_secret=" + secret;
    return {
        .url = grant_->url,
        .headers = {{"Content-Type", "application/x-www-form-urlencoded"}, {"Accept", "application/json"}},
        .body = std::move(form),
        .user = grant_->in_body ? "" : id,
        .password = secret};
}

std::string HttpCredentials::take_token(const HttpReply& reply) {
    if (!reply.is_success())
        return outage(token_endpoint, reply).cause;
    const nlohmann::json body = parse_body(reply);
    const std::string_view token = text_member(body, "access_token");
    if (token.empty() || !std::ranges::all_of(token, ascii::is_visible))
        return outage(token_endpoint, reply, "it gave no usable access_token").cause;
    granted_token_ = token;
    renew_at_ = Clock::now() + usable_lifetime(member(body, "expires_in"));
    return {};
}

void HttpCredentials::fail_waiting(const HttpReply& failed) {
    for (const Waiting& waiting : std::exchange(waiting_, {}))
        waiting.done(failed);
}

} // namespace outbox
