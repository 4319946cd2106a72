#pragma once

#include "bgworker/sender/sink_kinds.hpp"

namespace outbox {

SinkKind nakadi_sink_kind();

} // namespace outbox
