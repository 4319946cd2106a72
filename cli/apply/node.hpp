#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/apply/mistake.hpp"

namespace outbox::cli {

// A value of a YAML document, with its aliases and merge keys resolved. Asking it for what it is not throws a
// Mistake at its line.
struct Node {
    enum class Kind { null, scalar, list, map };

    Kind kind = Kind::null;
    std::string name; // its key, or that of the list it is in
    int line = 0;     // of its key, if it has one
    std::string scalar;
    int scalar_line = 0;
    std::shared_ptr<const std::vector<Node>> children; // shared, so that aliases cannot blow up a file

    explicit operator bool() const { return kind != Kind::null; }

    // Null if the map has no such member.
    const Node& operator[](std::string_view key) const;
    const Node& required(std::string_view key) const;
    bool has(std::string_view key) const { return kind == Kind::map && (*this)[key].line != 0; }
    // Refuses other keys, but for those starting with "x-", which are places for anchors.
    void allow_only(const std::vector<std::string_view>& keys) const;

    // Each of these takes null for absent or empty.
    const std::vector<Node>& members() const;
    std::vector<Node> items() const; // anything else counts as a list of one
    std::vector<Text> texts() const;
    Text text() const;
    std::optional<bool> boolean() const;
    std::optional<int> positive_integer(int most) const;
    // The choice that it spells, in any case.
    std::string_view one_of(const std::vector<std::string_view>& choices) const;
};

} // namespace outbox::cli
