#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "decoder/spool.hpp"

namespace outbox {

// Sorts pairs of numbers within about work_mem. No call takes long: add() sorts at most one run, and next()
// merges the runs a pair at a time. So the caller can keep a replication client from timing out, which it
// could not during tuplesort_performsort().
class SortedPairs {
public:
    using Pair = std::array<std::uint64_t, 2>;

    void add(Pair pair);
    // Ends the adding.
    std::optional<Pair> next();

private:
    // The unread rest of a sorted run.
    struct Run {
        std::uint64_t offset = 0; // in spool_, of what is not yet in `ahead`
        std::uint64_t end = 0;
        std::vector<Pair> ahead = {}; // the least is the last
    };

    void end_run();
    bool read_ahead(Run& run) const;

    std::vector<Pair> unsorted_;
    Spool spool_;
    std::vector<Run> runs_; // a heap, with the least pair on top
};

} // namespace outbox
