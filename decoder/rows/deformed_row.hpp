#pragma once

#include "pg/server.hpp"

#include <algorithm>
#include <array>

#include "common/buffer.hpp"

extern "C" {
#include "access/htup_details.h"
}

namespace outbox {

// The columns of a tuple. The methods run inside pg::call().
struct DeformedRow {
    // A tuple from the WAL may point to TOAST that an update left unchanged, and that is no longer safe to
    // follow. Such a value is taken from `old_tuple`, or else is absent.
    void deform(HeapTuple tuple, TupleDesc descriptor, bool from_wal, HeapTuple old_tuple);
    // After that: reads the absent values from the table, as far as it still has them.
    void fetch_absent(HeapTuple tuple, TupleDesc descriptor);
    // For a dead letter: one column as the server prints it, or else all, with | before each.
    void print(Buffer& out, TupleDesc descriptor, std::optional<int> only) const;

    bool is_absent(int index) const { return std::ranges::find(absent, index) != absent.end(); }

    std::array<Datum, MaxHeapAttributeNumber> values{};
    std::array<bool, MaxHeapAttributeNumber> nulls{};
    std::vector<int> absent; // the WAL lacks these; they are among the nulls
};

} // namespace outbox
