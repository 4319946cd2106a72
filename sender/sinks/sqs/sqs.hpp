#pragma once

#include "sender/sinks/sink_kinds.hpp"

namespace outbox {

SinkKind sqs_sink_kind();

} // namespace outbox
