#include <algorithm>
#include <cstdlib>
#include <sstream>

#include <nlohmann/json.hpp>

#include "common/ascii.hpp"
#include "common/limits.hpp"
#include "common/spelling.hpp"
#include "common/text.hpp"
#include "sender/http/http_headers.hpp"
#include "sender/http/http_url.hpp"
#include "sender/sinks/request_sink.hpp"
#include "sender/sinks/sqs/sqs_entries.hpp"
#include "sender/sinks/sqs/sqs_replies.hpp"

namespace outbox {
namespace {

constexpr std::size_t largest_batch = 10;
// Of one message, and of a batch.
constexpr std::size_t most_bytes = limits::mebibyte;

// From sqs.<region>.amazonaws.com and its FIPS and VPC variants, or <region>.queue.amazonaws.com.
std::string region_in(const std::string& host) {
    if (host.find(".amazonaws.") == std::string::npos && !host.ends_with(".api.aws"))
        return {};
    std::istringstream labels(host);
    for (std::string previous, label; std::getline(labels, label, '.'); previous = label) {
        if (previous == "sqs" || previous == "sqs-fips")
            return label;
        if (label == "queue")
            return previous;
    }
    return {};
}

std::string region_of(const Options& options, const HttpUrl& queue) {
    std::string region = options.text("region", region_in(queue.host()));
    if (region.empty())
        throw invalid_option("region", "is required, as \"queue_url\" names none",
                             "Add one such as \"eu-central-1\".");
    if (!std::ranges::all_of(region, [](char byte) { return ascii::is_alphanumeric(byte) || byte == '-'; }))
        throw invalid_option("region", "cannot be " + in_quotes(region), "Use one such as \"eu-central-1\".");
    return region;
}

// Only what the options name: no profile, and no metadata service.
class AwsCredentials {
public:
    explicit AwsCredentials(const Options& options)
        : key_id_(required(options, "access_key_id", "AWS_ACCESS_KEY_ID")),
          secret_key_(required(options, "secret_access_key", "AWS_SECRET_ACCESS_KEY")),
          session_token_(options.secret("session_token")) {
        constexpr const char* variable = "AWS_SESSION_TOKEN";
        const char* token = std::getenv(variable);
        if (!session_token_ && !options.has("access_key_id") && token != nullptr && *token != '\0')
            session_token_ = from_environment("session_token", variable);
    }

    // The three belong together, so they are read anew for each request rather than each on its own clock.
    void add_to(HttpRequest& request) {
        key_id_.expire();
        secret_key_.expire();
        request.user = header_secret("access_key_id", key_id_);
        request.password = secret_key_.value();
        if (session_token_) {
            session_token_->expire();
            request.secrets.push_back(header_secret("session_token", *session_token_));
            request.headers.emplace_back("X-Amz-Security-Token", request.secrets.back());
        }
    }

private:
    static Secret from_environment(std::string_view option, const char* variable) {
        return {option, nlohmann::json{{"env", variable}}};
    }

    static Secret required(const Options& options, std::string_view option, const char* variable) {
        const bool use_environment = options.boolean("credentials_from_environment", false);
        std::optional<Secret> given = options.secret(option);
        if (given.has_value() == use_environment)
            throw invalid_option(option,
                                 given ? "contradicts \"credentials_from_environment\"" : "is required",
                                 R"(Set either "access_key_id" and "secret_access_key", or )"
                                 R"("credentials_from_environment".)");
        return given ? *given : from_environment(option, variable);
    }

    Secret key_id_;
    Secret secret_key_;
    std::optional<Secret> session_token_;
};

class SqsSink final : public RequestSink {
public:
    static OptionTable option_table() {
        return with_shared_options({{{.name = "queue_url", .type = OptionType::url, .required = true},
                                     {.name = "endpoint", .type = OptionType::url},
                                     {.name = "region"},
                                     {.name = "access_key_id", .type = OptionType::secret},
                                     {.name = "secret_access_key", .type = OptionType::secret},
                                     {.name = "session_token", .type = OptionType::secret},
                                     {.name = "credentials_from_environment", .type = OptionType::boolean}}});
    }

    SqsSink(const SinkContext& context, const Options& options)
        : RequestSink(context, options, {.timeout = std::chrono::seconds(30), .requests = 16}),
          queue_(options, "queue_url"),
          endpoint_(options.has("endpoint") ? HttpUrl(options, "endpoint").root() : queue_.root()),
          scope_(region_of(options, queue_) + ":sqs"), aws_(options) {
        const std::string& url = queue_.text();
        if (queue_.has_credentials() || url.size() <= queue_.root().size() || url.ends_with('/') ||
            url.find_first_of("?#") != std::string::npos)
            throw invalid_option("queue_url", "is not the URL of a queue",
                                 "Write it as https://sqs.<region>.amazonaws.com/<account>/<queue>.");
    }

    SinkLimits limits() const override {
        return {.messages = batch_size(largest_batch, largest_batch),
                .bytes = most_bytes,
                .requests = requests_in_flight(),
                .ordering = Ordering::message_per_key};
    }

    std::size_t weight(const Message& message) const override { return sqs::message_size(message); }

    std::string test(std::string_view topic) override {
        const nlohmann::json body{{"QueueUrl", url_to_test(queue_, topic)},
                                  {"AttributeNames", nlohmann::json::array({"QueueArn"})}};
        return sqs::judge_test(await_reply(request_for("GetQueueAttributes", body.dump())));
    }

private:
    std::optional<std::string> refusal(const Message& message) const override {
        if (!message.body || message.body->empty() || !is_utf8(*message.body))
            return "an SQS message needs a body that is text, and not empty";
        if (weight(message) > most_bytes)
            return "the event is larger than the 1 MB that SQS accepts";
        return std::nullopt;
    }

    HttpRequest build(const Batch& batch) override {
        return request_for("SendMessageBatch", sqs::batch_request(queue_.for_topic(batch.topic), batch));
    }

    HttpRequest request_for(const std::string& action, std::string body) {
        HttpRequest request{.url = endpoint_,
                            .headers = {{"Content-Type", "application/x-amz-json-1.0"},
                                        {"X-Amz-Target", "AmazonSQS." + action}},
                            .body = std::move(body),
                            .aws_scope = scope_};
        aws_.add_to(request);
        return request;
    }

    std::vector<Outcome> classify(const Batch& batch, const HttpReply& reply) override {
        return sqs::classify(batch, reply);
    }

    HttpUrl queue_;
    std::string endpoint_;
    std::string scope_;
    AwsCredentials aws_;
};

} // namespace

SinkKind sqs_sink_kind() {
    return request_sink_kind<SqsSink>();
}

} // namespace outbox
