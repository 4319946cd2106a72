#pragma once

#include <cstdint>

// What the engine reports of a stream, and shared memory keeps for outbox.status.
namespace outbox {

enum class RelayState : std::uint8_t { starting, catching_up, streaming, retrying, blocked };

struct Counters {
    std::uint64_t delivered = 0;
    std::uint64_t filtered = 0;
    std::uint64_t dead_lettered = 0;
    std::uint64_t skipped = 0;
};

} // namespace outbox
