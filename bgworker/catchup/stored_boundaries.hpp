#pragma once

#include <map>

#include "pg/boundary.hpp"
#include "pg/query.hpp"

namespace outbox {

// Reads the boundaries in the progress tables' rows, each once. See control/catchup/boundaries.sql.
class StoredBoundaries {
public:
    // Inside a transaction.
    const pg::Boundary& read(const pg::Value& stored) {
        const std::string& text = stored.text();
        if (const auto known = known_.find(text); known != known_.end())
            return known->second;
        const std::vector<pg::Row> whole = pg::query(
            "SELECT coalesce((SELECT boundary FROM outbox._long_boundaries WHERE reference = $1), $1)",
            {text});
        return known_.emplace(text, pg::Boundary::parse(whole.at(0).first().text())).first->second;
    }

private:
    std::map<std::string, pg::Boundary> known_;
};

} // namespace outbox
