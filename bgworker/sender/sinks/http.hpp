#pragma once

#include "bgworker/sender/sink_kinds.hpp"

namespace outbox {

SinkKind http_sink_kind();

} // namespace outbox
