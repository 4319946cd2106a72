#include "bgworker/coverage.hpp"

#include "common/error.hpp"

namespace outbox {

Coverage::Leaf Coverage::read_leaf(const pg::Row& row) {
    if (!row["unlogged"].is_null())
        throw Error(sqlstate::not_in_prerequisite_state,
                    "table " + row["unlogged"].text() + " is unlogged, so its rows never reach the WAL",
                    "Make it logged, or detach it from its outbox.");
    Leaf leaf;
    leaf.admission = row["admission"].number();
    leaf.has_left = row["has_left"].flag();
    leaf.file = static_cast<Oid>(row["current_file"].number());
    if (!row["caught_up_to"].is_null())
        leaf.caught_up_to = pg::Boundary::parse(row["caught_up_to"].text());
    if (!row["widened_at"].is_null()) {
        leaf.widened_at = pg::Boundary::parse(row["widened_at"].text());
        leaf.former_types = EventTypePatterns(row["former_types"].text());
    }
    return leaf;
}

bool Coverage::reload() {
    std::unordered_map<Oid, Leaf> leaves;
    std::unordered_set<Oid> outboxes;
    bool any_pending = false;
    for (const pg::Row& row :
         pg::query("SELECT * FROM outbox._relay_leaves WHERE slot_name = $1", {slot_name_})) {
        leaves.emplace(row["leaf"].number(), read_leaf(row));
        outboxes.insert(static_cast<Oid>(row["outbox"].number()));
        any_pending |= row["pending"].flag();
    }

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

bool Coverage::note_change(Oid outbox, Oid leaf, pg::FullXid transaction, pg::FullXid next_xid) {
    former_types_ = nullptr;
    if (!outboxes_.contains(outbox))
        return false;
    const auto found = leaves_.find(leaf);
    if (found == leaves_.end())
        return true;
    const Leaf& known = found->second;
    if (!known.has_left)
        behind_[leaf] = next_xid;
    if (known.widened_at && known.widened_at->committed_before(transaction))
        former_types_ = &known.former_types;
    return !known.caught_up_to || !known.caught_up_to->committed_before(transaction);
}

void Coverage::store_horizon(pg::FullXid horizon) {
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
    for (const pg::Row& row : pg::query("SELECT outbox._store_horizon($1::xid8, $2::bigint[], $3::bigint[])",
                                        {horizon, pg::array_text(advanced), pg::array_text(departed)}))
        passed_over.insert(row.first().number());
    std::erase_if(behind_, [&](const auto& entry) {
        return horizon >= entry.second && !passed_over.contains(leaves_.at(entry.first).admission);
    });
}

} // namespace outbox
