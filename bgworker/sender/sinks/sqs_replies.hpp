#pragma once

#include <cstddef>
#include <vector>

#include "bgworker/sender/http_reply.hpp"

namespace outbox::sqs {

// The reply to a SendMessageBatch whose entries have the ids "0" to `count` - 1.
std::vector<Outcome> classify(std::size_t count, const HttpReply& reply);

} // namespace outbox::sqs
