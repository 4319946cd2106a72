#pragma once

#include "sender/sinks/sink_kinds.hpp"

namespace outbox {

std::string check_kafka_sink(std::string_view options);
std::unique_ptr<Sink> make_kafka_sink(const SinkContext& context, std::string_view options);

} // namespace outbox
