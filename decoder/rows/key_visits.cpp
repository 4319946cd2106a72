#include "decoder/rows/key_visits.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace outbox {

std::vector<std::size_t> order_for_one_key(std::span<const RowStep> steps) {
    // A visit is all the steps of one row, and goes by the index of its first.
    std::vector<std::size_t> visit_of(steps.size());
    std::unordered_multimap<std::uint64_t, std::size_t> present; // visits, by their row's latest values
    for (std::size_t i = 0; i < steps.size(); ++i) {
        const auto earlier = present.extract(steps[i].before);
        visit_of[i] = earlier ? earlier.mapped() : i;
        if (steps[i].after != 0)
            present.emplace(steps[i].after, visit_of[i]);
    }

    std::vector<std::size_t> order(steps.size());
    std::iota(order.begin(), order.end(), 0);
    if (present.size() > 1)
        return order;
    const auto has_left = [&](std::size_t i) {
        return present.empty() || visit_of[i] != present.begin()->second;
    };
    std::erase_if(order, [&](std::size_t i) { return has_left(i) && steps[visit_of[i]].may_be_a_guest; });
    std::ranges::stable_partition(order, has_left);
    return order;
}

} // namespace outbox
