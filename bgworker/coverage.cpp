#include "bgworker/coverage.hpp"

#include "common/error.hpp"
#include "pg/query.hpp"

namespace outbox {

bool Coverage::reload() {
    const std::vector<pg::Row> rows =
        pg::query("SELECT * FROM outbox._relay_leaves WHERE slot_name = $1", {slot_name_});
    const pg::FullXid next_xid = pg::next_xid();
    std::unordered_map<Oid, Leaf> leaves;
    bool any_pending = false;
    outboxes_.clear();
    for (const pg::Row& row : rows) {
        if (!row["unlogged"].is_null())
            throw Error(sqlstate::not_in_prerequisite_state,
                        "table " + row["unlogged"].text() + " is unlogged, so its rows never reach the WAL",
                        "Make it logged, or detach it from its outbox.");
        const auto oid = static_cast<Oid>(row["leaf"].number());
        Leaf& leaf = leaves[oid];
        leaf.admission = row["admission"].number();
        leaf.has_left = row["has_left"].flag();
        leaf.file = static_cast<Oid>(row["current_file"].number());
        if (!row["caught_up_to"].is_null())
            leaf.caught_up_to = pg::Boundary::parse(row["caught_up_to"].text());
        outboxes_.insert(static_cast<Oid>(row["outbox"].number()));
        any_pending |= row["pending"].flag();

        // A rewrite renumbers rows without any change being decoded.
        const auto known = leaves_.find(oid);
        if (known == leaves_.end() || known->second.admission != leaf.admission ||
            known->second.has_left != leaf.has_left || known->second.file != leaf.file)
            behind_[oid] = next_xid;
    }
    leaves_ = std::move(leaves);
    std::erase_if(behind_, [&](const auto& entry) { return !leaves_.contains(entry.first); });
    return any_pending;
}

bool Coverage::note_change(Oid outbox, Oid leaf, pg::FullXid transaction, pg::FullXid next_xid) {
    if (!outboxes_.contains(outbox))
        return false;
    const auto known = leaves_.find(leaf);
    if (known == leaves_.end())
        return true;
    behind_[leaf] = next_xid;
    return !known->second.caught_up_to || !known->second.caught_up_to->committed_before(transaction);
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
    pg::query("SELECT outbox._store_horizon($1::xid8, $2::bigint[], $3::bigint[])",
              {horizon, pg::array_text(advanced), pg::array_text(departed)});
    std::erase_if(behind_, [&](const auto& entry) { return horizon >= entry.second; });
}

} // namespace outbox
