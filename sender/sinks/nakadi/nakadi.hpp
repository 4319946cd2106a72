#pragma once

#include "sender/sinks/sink_kinds.hpp"

namespace outbox {

SinkKind nakadi_sink_kind();

} // namespace outbox
