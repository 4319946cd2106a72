#include "bgworker/catchup/coverage.hpp"

#include <algorithm>

#include "bgworker/slot/slot.hpp"
#include "common/error.hpp"

extern "C" {
#include "access/xlog.h"
#include "storage/standby.h"
}

namespace outbox {

Coverage::Leaf Coverage::read_leaf(const pg::Row& row, StoredBoundaries& boundaries) {
    if (!row["unlogged"].is_null())
        throw Error(sqlstate::not_in_prerequisite_state,
                    "table " + row["unlogged"].text() + " is unlogged, so its rows never reach the WAL",
                    "Make it logged, or detach it from its outbox.");
    Leaf leaf;
    leaf.admission = row["admission"].number();
    leaf.has_left = row["has_left"].flag();
    leaf.file = static_cast<Oid>(row["current_file"].number());
    if (!row["caught_up_to"].is_null())
        leaf.caught_up_to = boundaries.read(row["caught_up_to"]);
    if (!row["widened_at"].is_null()) {
        leaf.widened_at = boundaries.read(row["widened_at"]);
        leaf.former_types = EventTypePatterns(row["former_types"].text());
    }
    return leaf;
}

bool Coverage::is_deferred_catch_up_due() const {
    return !deferred_.empty() && slot::confirmed() >= deferred_until_;
}

void Coverage::defer(std::vector<std::uint64_t> admissions) {
    std::ranges::sort(admissions);
    if (!std::ranges::includes(deferred_, admissions)) {
        // The end of a record, unlike the insert position, is one that an idle slot reaches.
        deferred_until_ = pg::call(LogStandbySnapshot);
        pg::call([&] { XLogFlush(deferred_until_); });
    }
    deferred_ = std::move(admissions);
}

void Coverage::release_deferred_catch_up() const {
    pg::query("UPDATE outbox._horizons SET awaits_wal = false WHERE admission = ANY ($1::bigint[])",
              {pg::array_text(deferred_)});
}

bool Coverage::reload() {
    std::vector<std::uint64_t> awaiting;
    std::unordered_map<Oid, Leaf> leaves;
    std::unordered_set<Oid> outboxes;
    StoredBoundaries boundaries;
    bool any_pending = false;
    for (const pg::Row& row :
         pg::query("SELECT * FROM outbox._relay_leaves WHERE slot_name = $1", {slot_name_})) {
        leaves.emplace(row["leaf"].number(), read_leaf(row, boundaries));
        outboxes.insert(static_cast<Oid>(row["outbox"].number()));
        if (row["pending"].flag() && row["awaits_wal"].flag())
            awaiting.push_back(row["admission"].number());
        else
            any_pending |= row["pending"].flag();
    }
    defer(std::move(awaiting));
    is_deferring_ = (is_deferring_ && any_pending) || !deferred_.empty();

    const pg::FullXid next_xid = pg::next_xid();
    for (const auto& [oid, leaf] : leaves) {
        // A rewrite renumbers rows without any change being decoded.
        const auto known = leaves_.find(oid);
        if (known == leaves_.end() || known->second.admission != leaf.admission ||
            known->second.has_left != leaf.has_left || known->second.file != leaf.file)
            behind_[oid] = next_xid;
    }
    leaves_ = std::move(leaves);
    outboxes_ = std::move(outboxes);
    std::erase_if(behind_, [&](const auto& entry) { return !leaves_.contains(entry.first); });
    return any_pending;
}

bool Coverage::note_change(const OutboxTable& table, pg::FullXid transaction, pg::FullXid next_xid) {
    if (!carries(table.outbox))
        return false;
    const auto found = leaves_.find(table.leaf);
    if (found == leaves_.end()) {
        // The partition may have gone before its table joined.
        const auto root = leaves_.find(table.outbox);
        return !table.cdc || root == leaves_.end() || root->second.is_in_wal(transaction);
    }
    const Leaf& known = found->second;
    if (!known.has_left)
        behind_[table.leaf] = next_xid;
    return known.is_in_wal(transaction);
}

bool Coverage::was_replayed(const StoredEvent& event) const {
    const auto found = leaves_.find(event.leaf);
    if (found == leaves_.end())
        return false;
    const Leaf& leaf = found->second;
    return leaf.widened_at && leaf.widened_at->committed_before(event.source.transaction_id) &&
           !leaf.former_types.match(event.type);
}

void Coverage::store_horizon(pg::FullXid horizon, const std::string* boundary) {
    std::vector<std::uint64_t> advanced;
    std::vector<std::uint64_t> departed;
    for (const auto& [oid, enough] : behind_) {
        const Leaf& leaf = leaves_.at(oid);
        if (!leaf.has_left)
            advanced.push_back(leaf.admission);
        else if (horizon >= enough)
            departed.push_back(leaf.admission);
    }
    std::unordered_set<std::uint64_t> passed_over;
    for (const pg::Row& row :
         pg::query("SELECT outbox._store_horizon($1::xid8, $2::bigint[], $3::bigint[], $4)",
                   {horizon, pg::array_text(advanced), pg::array_text(departed),
                    boundary != nullptr ? pg::Value(*boundary) : std::nullopt}))
        passed_over.insert(row.first().number());
    std::erase_if(behind_, [&](const auto& entry) {
        return horizon >= entry.second && !passed_over.contains(leaves_.at(entry.first).admission);
    });
}

} // namespace outbox
