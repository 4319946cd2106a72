#include "bgworker/wal/deferred_changes.hpp"

#include <algorithm>

namespace outbox {
namespace {

constexpr std::size_t most_spans = 16'384;

} // namespace

void DeferredChanges::add(XLogRecPtr lsn, std::uint64_t relfilenode, CommandId command) {
    if (stages_.empty() || stages_.back().command != command)
        stages_.push_back({lsn, command, {}});
    stages_.back().tables.try_emplace(relfilenode);

    if (!spans_.empty() && lsn - spans_.back().last <= widest_gap_)
        spans_.back().last = lsn;
    else
        spans_.push_back({lsn, lsn});
    while (spans_.size() > most_spans)
        join_spans();
}

void DeferredChanges::join_spans() {
    widest_gap_ *= 2;
    std::size_t joined = 0;
    for (std::size_t i = 1; i < spans_.size(); ++i) {
        if (spans_[i].first - spans_[joined].last <= widest_gap_)
            spans_[joined].last = spans_[i].last;
        else
            spans_[++joined] = spans_[i];
    }
    spans_.resize(joined + 1);
}

const ChangedTable* DeferredChanges::table_of(XLogRecPtr lsn, std::uint64_t relfilenode) const {
    const ChangedTables& tables =
        std::prev(std::ranges::upper_bound(stages_, lsn, {}, &Stage::first))->tables;
    const auto found = tables.find(relfilenode);
    return found != tables.end() ? &found->second : nullptr;
}

} // namespace outbox
