#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "sender/http/http_client.hpp"
#include "sender/http/http_credentials.hpp"
#include "sender/http/http_url.hpp"
#include "sender/sinks/sink_kinds.hpp"

namespace outbox {

// A sink that makes one HTTP request of each batch. A subclass builds the request and classifies the reply.
// Its constructor only checks options, and so also serves `--check`.
class RequestSink : public Sink {
public:
    struct Defaults {
        Duration timeout;
        std::size_t requests;
    };

    void send(const Batch& batch, Completion complete) override;
    // As SinkKind::test.
    virtual std::string test(std::string_view topic) = 0;

protected:
    RequestSink(const SinkContext& context, const Options& options, const Defaults& defaults);
    // `own`, then the options that every such sink has.
    static OptionTable with_shared_options(std::initializer_list<OptionTable> own);

    // Why a message is not worth a request, if it is not.
    virtual std::optional<std::string> refusal(const Message& message) const = 0;
    virtual HttpRequest build(const Batch& batch) = 0;
    virtual std::vector<Outcome> classify(const Batch& batch, const HttpReply& reply) = 0;

    // Empty if every message can be sent.
    std::vector<Outcome> refusals(const Batch& batch) const;
    void exchange(HttpRequest request, HttpClient::Done done);
    // Runs the loop until the reply is there, so it is only for test().
    HttpReply await_reply(HttpRequest request);
    const HttpCredentials& credentials() const { return credentials_; }
    std::size_t requests_in_flight() const { return requests_; }
    // The stream's batch size if it has one, within `most`.
    std::size_t batch_size(std::size_t usual, std::size_t most) const;

private:
    EventLoop& loop_;
    HttpCredentials credentials_;
    HttpClient client_;
    bool gzip_;
    std::size_t requests_;
    std::size_t batch_size_;
};

// `Kind` has a static option_table(), and a constructor from a context and options.
template <typename Kind>
std::unique_ptr<Sink> make_request_sink(const SinkContext& context, std::string_view options) {
    return std::make_unique<Kind>(context, Options(options, Kind::option_table()));
}

template <typename Kind>
std::string check_request_sink(std::string_view text) {
    EventLoop idle;
    const Options options(text, Kind::option_table());
    const Kind checked({.loop = idle, .stream = {}}, options);
    return options.public_json();
}

template <typename Kind>
std::string test_request_sink(std::string_view options, std::string_view topic) {
    EventLoop loop;
    return Kind({.loop = loop, .stream = "test_sink"}, Options(options, Kind::option_table())).test(topic);
}

template <typename Kind>
SinkKind request_sink_kind() {
    return {check_request_sink<Kind>, make_request_sink<Kind>, test_request_sink<Kind>};
}

// For test(). Throws test_failure() if the URL needs a topic, or cannot hold this one.
std::string url_to_test(const HttpUrl& url, std::string_view topic);

// The bodies, which are JSON, as one array.
std::string json_array(const Batch& batch);

bool is_structured_cloudevent(const Message& message);
bool is_binary_cloudevent(const Message& message);
// HTTP and SQS have no keys, so it becomes a header, unless the message is a CloudEvent and holds it already.
std::optional<Header> key_header(const Message& message);

// For receivers that drop repeats. An id that is not a UUID may recur in another table, so it is hashed
// with the topic and body.
std::string deduplication_id(const Message& message);
std::string sha256_hex(std::initializer_list<std::string_view> parts);
// Nothing where OpenSSL has no MD5, as in FIPS mode.
std::optional<std::string> md5_hex(std::string_view bytes);

} // namespace outbox
