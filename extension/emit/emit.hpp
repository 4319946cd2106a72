#pragma once

#include "extension/capture/event_target.hpp"

namespace outbox {

// Adds a transform's message to an outbox of `event_type`: to `own` if that is one, or else as emit() would,
// preferring the outbox beside `source`. Where the type was made from {op}, it decides the event's op.
// Runs inside pg::call().
void emit_message(const char* event_type, NewEvent event, Oid own, Oid source, EventTarget target);

} // namespace outbox
