#pragma once

#include "sender/sinks/sink_kinds.hpp"

namespace outbox {

SinkKind http_sink_kind();

} // namespace outbox
