#pragma once

#include "decoder/plugin.hpp"

namespace outbox {

// Writes a line per event for pg_recvlogical and the SQL slot functions, as the client's options say.
std::unique_ptr<EventConsumer> make_client_output(LogicalDecodingContext* context);

} // namespace outbox
