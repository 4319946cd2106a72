#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// Unless a unique index checks a key at once, two rows can have it for part of a transaction. With rows 1 and
// 2, UPDATE t SET id = id + 1 logs "1 leaves, 2 arrives, 2 leaves, 3 arrives", and a consumer that applies
// this by key loses row 2. So a transaction's events of one key are put in an order that ends with the row
// that stays.
namespace outbox {

// What one event does to one row under its key. The WAL names a row only by its logged values, so a hash of
// those stands for it.
struct RowStep {
    std::uint64_t before = 0; // 0 if the row arrives at the key
    std::uint64_t after = 0;  // 0 if it leaves
    // For an arrival: if the row leaves again, none of its events under this key are sent. The key may belong
    // to a row that the transaction never touches, and that no event could bring back after a delete.
    bool may_be_a_guest = false;
};

// The indexes of the steps that are to be sent, in their order. If several rows stay, the key is not one
// row's, and nothing changes.
std::vector<std::size_t> order_for_one_key(std::span<const RowStep> steps);

} // namespace outbox
