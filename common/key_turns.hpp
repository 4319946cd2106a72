#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <span>
#include <vector>

// Orders the changes to one key, for captures and for tables of register_cdc().
//
// Unless a unique index checks a key at once, two rows can have it for part of a transaction. With rows 1
// and 2, UPDATE t SET id = id + 1 gives "1 leaves, 2 arrives, 2 leaves, 3 arrives", and a consumer that
// applies this by key loses row 2. So the rows of a key take turns: first the one that had it and gave it up,
// then each that came and went, then the one that keeps it.
namespace outbox {

// What one change does to one row under its key. A `Version` tells that row from the others of the key.
template <typename Version>
struct KeyStep {
    Version before{}; // Version{} if the row arrives at the key
    Version after{};  // Version{} if it leaves
    // For an arrival: if the row leaves again, none of its steps are sent. The key may belong to a row that
    // the transaction never touches, and that no event could bring back after a delete.
    bool is_omitted_if_it_leaves = false;
};

// The steps of one key are ordered in memory. Without a constraint, a key with this many is taken to be no
// row's own, as with a tenant's id, and its steps keep their order.
inline bool is_too_common_for_turns(std::size_t steps, bool has_constraint) {
    constexpr std::size_t most_without_constraint = 65'536;
    return !has_constraint && steps > most_without_constraint;
}

// The indexes of the steps that are to be sent, in their new order. If several rows keep the key, it is not
// one row's, and nothing changes.
template <typename Version>
std::vector<std::size_t> take_turns(std::span<const KeyStep<Version>> steps) {
    // Each row goes by the index of its first step.
    std::vector<std::size_t> row_of(steps.size());
    std::multimap<Version, std::size_t> present; // the rows that have the key, by their latest version
    for (std::size_t i = 0; i < steps.size(); ++i) {
        const auto earlier = present.extract(steps[i].before);
        row_of[i] = earlier ? earlier.mapped() : i;
        if (steps[i].after != Version{})
            present.emplace(steps[i].after, row_of[i]);
    }

    std::vector<std::size_t> order(steps.size());
    std::iota(order.begin(), order.end(), 0);
    if (present.size() > 1)
        return order;
    const auto stays = [&](std::size_t i) {
        return !present.empty() && row_of[i] == present.begin()->second;
    };
    const auto came = [&](std::size_t i) { return steps[row_of[i]].before == Version{}; };
    std::erase_if(order, [&](std::size_t i) {
        return came(i) && !stays(i) && steps[row_of[i]].is_omitted_if_it_leaves;
    });
    std::ranges::stable_sort(order, {}, [&](std::size_t i) {
        return stays(i) ? steps.size() + 1 : came(i) ? row_of[i] + 1 : 0;
    });
    return order;
}

} // namespace outbox
