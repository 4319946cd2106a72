#pragma once

#include <string>
#include <string_view>

#include "sender/http/http_reply.hpp"
#include "sender/http/http_url.hpp"

// What outbox.test_sink() tries for each kind of sink. Nothing here sends an event, or creates a topic or
// a file. Each function returns what it found, or throws Error with the cause; neither holds a secret.
namespace outbox::connection_test {

// These may block. `topic` is empty if the user named none.
std::string try_sink(std::string_view kind, std::string_view options, std::string_view topic);
std::string try_file(std::string_view options, std::string_view topic);
std::string try_kafka(std::string_view options, std::string_view topic);

std::string url_for(const HttpUrl& url, std::string_view topic);
std::string sqs_attributes_request(const std::string& queue_url);

// The reply to OPTIONS.
std::string judge_http(const HttpReply& reply);
// The reply to a GET of one event type, or of all.
std::string judge_nakadi(std::string_view event_type, const HttpReply& reply);
// The reply to GetQueueAttributes.
std::string judge_sqs(const HttpReply& reply);

} // namespace outbox::connection_test
