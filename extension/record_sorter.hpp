#pragma once

#include "pg/server.hpp"

extern "C" {
#include "utils/tuplesort.h"
}

namespace outbox {

// Sorts records by their bytes, within work_mem. Plain data that lives in the current memory context, used
// inside pg::call().
class RecordSorter {
public:
    RecordSorter();

    void add(std::string_view record);
    // Ends the adding. The record lasts until the next call, and after the last one the sorter is closed.
    std::optional<std::string_view> next();

private:
    TupleTableSlot* input_;
    TupleTableSlot* output_;
    Tuplesortstate* sorter_;
    bool is_sorted_ = false;
};

} // namespace outbox
