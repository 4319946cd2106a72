#include <algorithm>
#include <array>
#include <ctime>

#include "common/limits.hpp"
#include "sender/http/http_headers.hpp"
#include "sender/http/http_url.hpp"
#include "sender/sinks/http/webhook_signature.hpp"
#include "sender/sinks/request_sink.hpp"

namespace outbox {
namespace {

constexpr std::string_view peer = "the receiver";
constexpr std::size_t usual_batch = 100;
constexpr std::size_t largest_batch = 10000;
constexpr std::size_t batch_bytes = limits::mebibyte;
constexpr std::size_t most_header_bytes = std::size_t{64} * 1024;

std::size_t header_bytes(const Message& message) {
    constexpr std::size_t punctuation = 4;
    std::size_t bytes = message.id.size() + key_header(message).value_or(Header()).value.size();
    for (const Header& header : message.headers)
        bytes += header.name.size() + header.value.size() + punctuation;
    return bytes;
}

// Whether only its header `op` tells the message from one that sets a row, as in the payload format.
bool removes_rows_by_header(const Message& message) {
    return !is_structured_cloudevent(message) &&
           std::ranges::any_of(message.headers, [](const Header& header) {
               return header.name == "op" && (header.value == "delete" || header.value == "truncate");
           });
}

// Whether a 400 is the page with which nginx, Apache or Go refuse a connection's TLS, whatever its request.
bool is_about_tls(const HttpReply& reply) {
    constexpr std::array<std::string_view, 5> phrases = {
        "<title>400 The SSL certificate error", "<title>400 No required SSL certificate was sent",
        "<title>400 The plain HTTP request was sent to HTTPS port",
        "speaking plain HTTP to an SSL-enabled server port",
        "Client sent an HTTP request to an HTTPS server"};
    return reply.status == http_status::bad_request &&
           std::ranges::any_of(phrases, [&](std::string_view phrase) {
               return reply.body.find(phrase) != std::string::npos;
           });
}

// The reply to OPTIONS.
std::string judge_test(const HttpReply& reply) {
    constexpr int method_not_allowed = 405;
    constexpr int not_implemented = 501;
    if (reply.is_success() || reply.status == http_status::bad_request ||
        reply.status == method_not_allowed || reply.status == not_implemented)
        return reply_summary(peer, reply) + " to OPTIONS; only an event can show that it accepts one";
    const bool is_ambiguous =
        reply.status == http_status::forbidden || reply.status == http_status::not_found;
    throw test_failure(
        outage(peer, reply,
               is_ambiguous ? "check the path and the credentials, unless it answers so to all but POST" : "")
            .cause);
}

class HttpSink final : public RequestSink {
public:
    static OptionTable option_table() {
        return with_shared_options({{{.name = "url", .type = OptionType::url, .required = true},
                                     {.name = "batch", .type = OptionType::boolean},
                                     {.name = "gzip", .type = OptionType::boolean},
                                     {.name = "signing_secret", .type = OptionType::secret}},
                                    HttpCredentials::option_table()});
    }

    HttpSink(const SinkContext& context, const Options& options)
        : RequestSink(context, options, {.timeout = std::chrono::seconds(30), .requests = 8}),
          url_(options, "url"), batches_(options.boolean("batch", false)),
          signing_secret_(options.secret("signing_secret")) {
        if (signing_secret_ && signing_secret_->is_literal())
            webhook_signature(signing_secret_->value(), {}, {}, {});
    }

    SinkLimits limits() const override {
        return {.messages = batches_ ? batch_size(usual_batch, largest_batch) : 1,
                .bytes = batch_bytes,
                .requests = requests_in_flight(),
                .ordering = Ordering::request_per_key};
    }

    // Being too heavy for any batch is what gets a message a request of its own.
    std::size_t weight(const Message& message) const override {
        return sends_headers(message) ? batch_bytes + 1 : Sink::weight(message) + 1;
    }

    std::string test(std::string_view topic) override {
        if (signing_secret_)
            webhook_signature(signing_secret_->value(), {}, {}, {});
        return judge_test(await_reply({.url = url_to_test(url_, topic), .method = "OPTIONS"}));
    }

private:
    bool goes_in_array(const Message& message) const {
        return batches_ && message.body && message.content_type.ends_with("json") &&
               !is_binary_cloudevent(message);
    }

    // A request has the headers of one message at most.
    bool sends_headers(const Message& message) const {
        return !goes_in_array(message) || removes_rows_by_header(message);
    }

    std::optional<std::string> refusal(const Message& message) const override {
        if (!url_.can_hold(message.topic))
            return "a topic that is only dots cannot be part of a URL";
        if (sends_headers(message) && header_bytes(message) > most_header_bytes)
            return "the event's headers are longer than the 64 kB that a request may have";
        return std::nullopt;
    }

    HttpRequest build(const Batch& batch) override {
        const Message& first = *batch.messages.front();
        HttpRequest request{.url = url_.for_topic(batch.topic)};
        std::string_view type = first.content_type.empty() ? "application/octet-stream" : first.content_type;
        if (goes_in_array(first)) {
            type =
                is_structured_cloudevent(first) ? "application/cloudevents-batch+json" : "application/json";
            request.body = json_array(batch);
        } else {
            request.body = first.body.value_or("");
        }
        if (sends_headers(first))
            add_headers(request, first);
        request.headers.emplace_back("Content-Type", type);
        if (signing_secret_)
            sign(request, batch, signing_secret_->value());
        return request;
    }

    void add_headers(HttpRequest& request, const Message& message) const {
        for (const auto& [name, value, is_null] : message.headers) {
            if (is_null)
                continue;
            const bool taken = name.empty() || is_reserved_header(name) || credentials().sets_header(name);
            request.headers.emplace_back((taken ? "header-" : "") + safe_header_name(name),
                                         safe_header_value(value));
        }
        if (const std::optional<Header> key = key_header(message))
            request.headers.emplace_back(key->name, safe_header_value(key->value));
    }

    static void sign(HttpRequest& request, const Batch& batch, std::string_view secrets) {
        const std::string id = webhook_id(batch);
        const std::string timestamp = std::to_string(std::time(nullptr));
        request.headers.emplace_back("webhook-id", id);
        request.headers.emplace_back("webhook-timestamp", timestamp);
        request.headers.emplace_back("webhook-signature",
                                     webhook_signature(secrets, id, timestamp, *request.body));
    }

    // Receivers drop a request whose id they have seen, so only the same events may have the same one.
    static std::string webhook_id(const Batch& batch) {
        std::string ids;
        for (const Message* message : batch.messages)
            ids.append(ids.empty() ? "" : " ").append(deduplication_id(*message));
        return batch.messages.size() == 1 ? ids : sha256_hex({ids});
    }

    std::vector<Outcome> classify(const Batch& batch, const HttpReply& reply) override {
        // Which events of the array it has taken, only that receiver's own format would tell.
        if (reply.status == http_status::multi_status && goes_in_array(*batch.messages.front()))
            return {outage(peer, reply, "it may have taken only part of the batch")};
        if (is_about_tls(reply))
            return {Outcome::retry(reply_summary(peer, reply) +
                                   ": it needs https, or a valid client certificate")};
        if (reply.is_success())
            return {Outcome::delivered()};
        if (reply.status == http_status::bad_request || reply.status == http_status::content_too_large ||
            reply.status == http_status::unprocessable)
            return {Outcome::split(reply_summary(peer, reply), excerpt(reply.body))};
        if (signing_secret_)
            signing_secret_->expire();
        return {outage(peer, reply)};
    }

    HttpUrl url_;
    bool batches_;
    std::optional<Secret> signing_secret_;
};

} // namespace

SinkKind http_sink_kind() {
    return request_sink_kind<HttpSink>();
}

} // namespace outbox
