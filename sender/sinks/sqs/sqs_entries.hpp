#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "common/buffer.hpp"
#include "sender/sinks/sink.hpp"

namespace outbox::sqs {

// The body as it is sent: in JSON, the characters that SQS refuses are escapes. It may view `scratch`.
std::string_view body_of(const Message& message, Buffer& scratch);

// What SQS counts against its limits: the body and the attributes.
std::size_t message_size(const Message& message);

// The body of a SendMessageBatch request. An entry's id is its position.
std::string batch_request(std::string_view queue_url, const Batch& batch);

} // namespace outbox::sqs
