#include "decoder/rows/sorted_pairs.hpp"

#include <algorithm>

namespace outbox {
namespace {

constexpr std::size_t pairs_read_ahead = 256;
// Sorting this many takes a fraction of a second.
constexpr std::size_t longest_run = std::size_t{1} << 20;

constexpr auto least_pair = [](const auto& run) { return run.ahead.back(); };

} // namespace

void SortedPairs::add(Pair pair) {
    unsorted_.push_back(pair);
    // With very many runs, what is read ahead of them would outgrow work_mem, so later ones are longer.
    const std::size_t length =
        std::max(std::size_t{1024} * work_mem / sizeof(Pair), runs_.size() * pairs_read_ahead);
    if (unsorted_.size() >= std::min(length, longest_run))
        end_run();
}

void SortedPairs::end_run() {
    std::ranges::sort(unsorted_);
    Run run{.offset = spool_.size()};
    spool_.append({reinterpret_cast<const char*>(unsorted_.data()), unsorted_.size() * sizeof(Pair)});
    run.end = spool_.size();
    unsorted_.clear();
    read_ahead(run);
    runs_.push_back(std::move(run));
    std::ranges::push_heap(runs_, std::greater(), least_pair);
}

// False at the run's end.
bool SortedPairs::read_ahead(Run& run) const {
    if (run.ahead.empty() && run.offset < run.end) {
        run.ahead.resize(std::min<std::uint64_t>((run.end - run.offset) / sizeof(Pair), pairs_read_ahead));
        spool_.read(run.offset, run.ahead.data(), run.ahead.size() * sizeof(Pair));
        run.offset += run.ahead.size() * sizeof(Pair);
        std::ranges::reverse(run.ahead);
    }
    return !run.ahead.empty();
}

std::optional<SortedPairs::Pair> SortedPairs::next() {
    if (!unsorted_.empty())
        end_run();
    if (runs_.empty())
        return std::nullopt;
    std::ranges::pop_heap(runs_, std::greater(), least_pair);
    const Pair least = runs_.back().ahead.back();
    runs_.back().ahead.pop_back();
    if (read_ahead(runs_.back()))
        std::ranges::push_heap(runs_, std::greater(), least_pair);
    else
        runs_.pop_back();
    return least;
}

} // namespace outbox
