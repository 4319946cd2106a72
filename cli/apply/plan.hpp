#pragma once

#include <compare>
#include <map>
#include <string>
#include <vector>

#include "cli/apply/mistake.hpp"

// What a manifest wants in one database, in pg_outbox's own terms.
namespace outbox::cli {

enum class Kind { table, publisher, stream };

// By the names of the SQL functions' arguments and options. An empty value is not set.
using Settings = std::map<std::string, std::string>;

struct Object {
    Kind kind;
    std::string name; // a table's is as regclass writes it

    auto operator<=>(const Object&) const = default;
};

struct Declaration {
    Object object;
    int line = 0;
    bool names_database = false;
    Settings settings; // a setting that is not among them stays as it is
    Settings initial;  // for its creation only
    // Words of the server's errors, and the lines that they point to. The first that matches counts.
    std::vector<std::pair<std::string, int>> blame;
    // An operator's stream carries these outboxes and no others. Each has its event type.
    std::map<std::string, std::string> outboxes;
};

using Plan = std::vector<Declaration>;

} // namespace outbox::cli
