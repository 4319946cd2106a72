#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "sender/event_loop.hpp"
#include "sender/sinks/sink.hpp"

namespace outbox {

struct SinkContext {
    EventLoop& loop;
    std::string stream;
    std::size_t batch_size = 0; // the stream's; 0 leaves it to the sink
};

// `options` is a JSON object. All functions throw Error if it is not valid.
struct SinkKind {
    std::string_view name;
    // Returns the options with their secrets masked. Touches neither the network nor a secret's file.
    std::string (*check)(std::string_view options);
    // A failure is an outage: it is called again later.
    std::unique_ptr<Sink> (*make)(const SinkContext& context, std::string_view options);
    // See sinks/connection_tests.hpp.
    std::string (*test)(std::string_view options, std::string_view topic);
};

// Throws Error, with the nearest name, if there is no such kind.
const SinkKind& find_sink_kind(std::string_view name);

} // namespace outbox
