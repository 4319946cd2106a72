#include "cli/apply/node.hpp"

#include <algorithm>

#include "common/ascii.hpp"
#include "common/spelling.hpp"
#include "common/text.hpp"

namespace outbox::cli {
namespace {

std::string title(const Node& node) {
    return node.name.empty() ? "this entry" : in_quotes(node.name);
}

} // namespace

const Node& Node::operator[](std::string_view key) const {
    static const Node absent;
    const auto found = std::ranges::find(members(), key, &Node::name);
    return found == members().end() ? absent : *found;
}

const Node& Node::required(std::string_view key) const {
    const Node& member = (*this)[key];
    if (member.line == 0)
        throw Mistake(line, in_quotes(key) + " is missing" + (name.empty() ? "" : " from " + title(*this)));
    if (!member || (member.children ? member.children->empty() : member.scalar.empty()))
        throw Mistake(member.line, in_quotes(key) + " is empty");
    return member;
}

void Node::allow_only(const std::vector<std::string_view>& keys) const {
    for (const Node& member : members())
        if (!member.name.starts_with("x-") && std::ranges::find(keys, member.name) == keys.end())
            throw Mistake(member.line, unknown_name("setting", member.name, keys));
}

const std::vector<Node>& Node::members() const {
    static const std::vector<Node> none;
    if (kind == Kind::null)
        return none;
    if (kind != Kind::map)
        throw Mistake(line, title(*this) + " must be a map",
                      "Write indented lines of \"key: value\" under it.");
    return *children;
}

std::vector<Node> Node::items() const {
    if (kind == Kind::null)
        return {};
    std::vector<Node> items = kind == Kind::list ? *children : std::vector{*this};
    for (Node& item : items)
        item.name = name;
    return items;
}

std::vector<Text> Node::texts() const {
    std::vector<Text> texts;
    for (const Node& item : items()) {
        if (item.text().value.empty())
            throw Mistake(item.line, title(*this) + " has an empty entry");
        texts.push_back(item.text());
    }
    return texts;
}

Text Node::text() const {
    if (children)
        throw Mistake(line, title(*this) + " must be text, not a " + (kind == Kind::map ? "map" : "list"),
                      "Put quotes around text that starts with [ or {, or holds a colon.");
    return {scalar, scalar.empty() ? 0 : line};
}

std::optional<bool> Node::boolean() const {
    if (!text())
        return std::nullopt;
    // Both products read YAML 1.1.
    for (const std::string_view word : {"true", "yes", "on", "y"})
        if (ascii::equals_ignoring_case(scalar, word))
            return true;
    for (const std::string_view word : {"false", "no", "off", "n"})
        if (ascii::equals_ignoring_case(scalar, word))
            return false;
    throw Mistake(line, title(*this) + " must be true or false, not " + in_quotes(scalar));
}

std::optional<int> Node::positive_integer(int most) const {
    if (!text())
        return std::nullopt;
    const int value = parse_number<int>(scalar).value_or(0);
    // YAML 1.1 reads 010 as eight, and 1.2 as ten.
    if (scalar[0] == '0' || value < 1 || value > most)
        throw Mistake(line,
                      title(*this) + " must be a whole number from 1 to " + std::to_string(most) + ", not " +
                          in_quotes(scalar),
                      "Write digits only, with no leading zero.");
    return value;
}

std::string_view Node::one_of(const std::vector<std::string_view>& choices) const {
    if (!text())
        return {};
    for (const std::string_view choice : choices)
        if (ascii::equals_ignoring_case(scalar, choice))
            return choice;
    throw Mistake(line, unknown_name(name, scalar, choices));
}

} // namespace outbox::cli
