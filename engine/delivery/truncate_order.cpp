#include "engine/delivery/truncate_order.hpp"

namespace outbox {

std::vector<std::uint64_t> TruncateOrder::predecessors(std::uint32_t outbox, Op op,
                                                       const Window& window) const {
    std::vector<std::uint64_t> numbers;
    if (op != Op::truncate) {
        const auto last = truncates_.find(outbox);
        if (last != truncates_.end() && window.unanswered(last->second) != nullptr)
            numbers.push_back(last->second);
        return numbers;
    }
    window.for_each_message([&](const Window::Entry& entry) {
        if (entry.outbox == outbox)
            numbers.push_back(entry.number);
    });
    if (const auto gap = gaps_.find(outbox); gap != gaps_.end())
        numbers.push_back(gap->second);
    return numbers;
}

void TruncateOrder::note_gap(std::uint32_t outbox, Op op, const Window& window) {
    const std::uint64_t number = window.next_number() - 1;
    gaps_[outbox] = number;
    note_message(outbox, op, number);
}

} // namespace outbox
