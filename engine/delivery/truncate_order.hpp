#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "engine/window.hpp"

namespace outbox {

// A truncate has no key to keep it in order. So it is sent once the earlier events of its outbox are
// answered, and the later ones wait for its answer. An event of another outbox that keeps failing holds up
// neither.
class TruncateOrder {
public:
    // The window's entries that must be answered before this event is sent.
    std::vector<std::uint64_t> predecessors(std::uint32_t outbox, Op op, const Window& window) const;

    void note_message(std::uint32_t outbox, Op op, std::uint64_t number) {
        if (op == Op::truncate)
            truncates_[outbox] = number;
    }
    // The event was left in the WAL, and the window's last entry stands for it.
    void note_gap(std::uint32_t outbox, Op op, const Window& window);

private:
    // By outbox, the number of an entry.
    std::map<std::uint32_t, std::uint64_t> truncates_;
    std::map<std::uint32_t, std::uint64_t> gaps_;
};

} // namespace outbox
