#pragma once

#include "bgworker/sender/sink_kinds.hpp"

namespace outbox {

SinkKind sqs_sink_kind();

} // namespace outbox
