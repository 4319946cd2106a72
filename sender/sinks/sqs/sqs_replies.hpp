#pragma once

#include <vector>

#include "sender/http/http_reply.hpp"

namespace outbox::sqs {

// The reply to a SendMessageBatch whose entries have their positions, from "0", as ids.
std::vector<Outcome> classify(const Batch& batch, const HttpReply& reply);
// A reply that refuses a whole request.
Outcome classify_error(const HttpReply& reply);
// For SinkKind::test: the reply to GetQueueAttributes.
std::string judge_test(const HttpReply& reply);

} // namespace outbox::sqs
