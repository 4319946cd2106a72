#include "sender/sinks/request_sink.hpp"

#include <algorithm>
#include <array>

#include <openssl/evp.h>

#include "common/text.hpp"
#include "sender/body/gzip.hpp"

namespace outbox {
namespace {

std::optional<std::string> digest_hex(const EVP_MD* algorithm, std::string_view bytes) {
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), &size, algorithm, nullptr) != 1)
        return std::nullopt;
    constexpr std::string_view digits = "0123456789abcdef";
    std::string hex;
    for (unsigned i = 0; i < size; ++i)
        hex.append({digits[digest[i] >> 4], digits[digest[i] & 15]});
    return hex;
}

} // namespace

RequestSink::RequestSink(const SinkContext& context, const Options& options, const Defaults& defaults)
    : loop_(context.loop), credentials_(options),
      client_(context.loop, HttpSettings(options, defaults.timeout)), gzip_(options.boolean("gzip", false)),
      requests_(static_cast<std::size_t>(
          options.integer("max_in_flight", static_cast<std::int64_t>(defaults.requests)))),
      batch_size_(context.batch_size) {}

OptionTable RequestSink::with_shared_options(std::initializer_list<OptionTable> own) {
    OptionTable table;
    for (const OptionTable& part : own)
        table.insert(table.end(), part.begin(), part.end());
    table.push_back({.name = "max_in_flight", .type = OptionType::integer, .least = 1, .most = 256});
    const OptionTable connection = HttpSettings::option_table();
    table.insert(table.end(), connection.begin(), connection.end());
    return table;
}

void RequestSink::send(const Batch& batch, Completion complete) {
    if (const std::vector<Outcome> refused = refusals(batch); !refused.empty()) {
        complete(refused);
        return;
    }
    exchange(build(batch), [this, &batch, complete = std::move(complete)](const HttpReply& reply) {
        complete(classify(batch, reply));
    });
}

std::vector<Outcome> RequestSink::refusals(const Batch& batch) const {
    std::vector<Outcome> outcomes;
    for (std::size_t i = 0; i < batch.messages.size(); ++i) {
        if (std::optional<std::string> cause = refusal(*batch.messages[i])) {
            outcomes.resize(batch.messages.size(), Outcome::again());
            outcomes[i] = Outcome::rejected(std::move(*cause));
        }
    }
    return outcomes;
}

void RequestSink::exchange(HttpRequest request, HttpClient::Done done) {
    if (gzip_ && request.body) {
        request.body = gzip(*request.body);
        request.headers.emplace_back("Content-Encoding", "gzip");
    }
    credentials_.start(client_, std::move(request), std::move(done));
}

HttpReply RequestSink::await_reply(HttpRequest request) {
    std::optional<HttpReply> reply;
    exchange(std::move(request), [&](const HttpReply& received) { reply = received; });
    while (!reply)
        loop_.run_once(never);
    return *reply;
}

std::size_t RequestSink::batch_size(std::size_t usual, std::size_t most) const {
    return batch_size_ == 0 ? usual : std::min(batch_size_, most);
}

std::string url_to_test(const HttpUrl& url, std::string_view topic) {
    if (topic.empty() && url.for_topic(topic) != url.text())
        throw test_failure("the sink's URL has {topic}: name one with topic => ...");
    if (!url.can_hold(topic))
        throw test_failure("a topic that is only dots cannot be part of a URL");
    return url.for_topic(topic);
}

std::string json_array(const Batch& batch) {
    std::size_t size = 1;
    for (const Message* message : batch.messages)
        size += message->body.value_or("").size() + 1;
    std::string array;
    array.reserve(size);
    for (const Message* message : batch.messages)
        array.append(1, array.empty() ? '[' : ',').append(message->body.value_or(""));
    array += ']';
    return array;
}

bool is_structured_cloudevent(const Message& message) {
    return message.content_type == "application/cloudevents+json";
}

bool is_binary_cloudevent(const Message& message) {
    return !message.headers.empty() && message.headers.front().name == "ce-specversion";
}

std::optional<Header> key_header(const Message& message) {
    if (!message.key || is_structured_cloudevent(message) || is_binary_cloudevent(message))
        return std::nullopt;
    return Header{"outbox-key", *message.key};
}

std::string deduplication_id(const Message& message) {
    const std::string id =
        is_uuid(message.id) ? std::string(message.id)
                            : sha256_hex({message.topic, "\n", message.id, "\n", message.body.value_or("")});
    // Under the event's own id, its dead letter would make a redrive look like a repeat.
    return message.is_dead_letter ? sha256_hex({"dead letter\n", id}) : id;
}

std::string sha256_hex(std::initializer_list<std::string_view> parts) {
    std::string text;
    for (const std::string_view part : parts)
        text += part;
    const std::optional<std::string> hex = digest_hex(EVP_sha256(), text);
    if (!hex)
        throw Error(sqlstate::system_error, "could not compute a SHA-256 digest");
    return *hex;
}

std::optional<std::string> md5_hex(std::string_view bytes) {
    return digest_hex(EVP_md5(), bytes);
}

} // namespace outbox
