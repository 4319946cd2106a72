#include "decoder/filter/filter_logic.hpp"

#include <algorithm>

#include "common/ascii.hpp"
#include "common/json/json_text.hpp"

namespace outbox {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;
// What is nested deeper counts as one condition, which bounds the stack.
constexpr int deepest = 200;

// Calls `visit` with each position outside a string, until it returns true. Returns that position.
template <typename Visit>
std::size_t find_outside_strings(std::string_view text, Visit visit) {
    for (std::size_t at = 0; at < text.size(); ++at) {
        if (text[at] == '"')
            at += json::first_value(text.substr(at)).size() - 1;
        else if (visit(at))
            return at;
    }
    return nowhere;
}

std::size_t find_outside_parentheses(std::string_view text, std::string_view wanted) {
    int depth = 0;
    return find_outside_strings(text, [&](std::size_t at) {
        depth += text[at] == '(' ? 1 : text[at] == ')' ? -1 : 0;
        return depth == 0 && text.substr(at).starts_with(wanted);
    });
}

bool is_in_parentheses(std::string_view text) {
    return text.starts_with('(') && find_outside_parentheses(text, ")") == text.size() - 1;
}

// Takes ."a"."b" off the front of `text`.
std::vector<std::string> take_members(std::string_view& text) {
    std::vector<std::string> members;
    while (text.starts_with(".\"")) {
        const std::string_view name = json::first_value(text.substr(1));
        members.push_back(json::unescaped(name));
        text.remove_prefix(1 + name.size());
    }
    return members;
}

bool is_arithmetic(std::string_view rest) {
    return rest.starts_with('+') || rest.starts_with('/') || rest.starts_with('%') ||
           rest.starts_with(" * ") || (rest.starts_with('-') && rest.size() > 1 && !ascii::is_digit(rest[1]));
}

std::string_view literal_type(std::string_view text) {
    if (text.empty() || json::first_value(text) != text)
        return {};
    if (text.starts_with('"'))
        return "string";
    if (text == "true" || text == "false")
        return "boolean";
    return text.find_first_not_of("-.0123456789") == nowhere ? "number" : "";
}

std::optional<Condition::Comparison> as_comparison(std::string_view text) {
    for (const std::string_view sign : {" == ", " != ", " < ", " <= ", " > ", " >= ", " starts with "}) {
        const std::size_t at = find_outside_parentheses(text, sign);
        if (at == nowhere)
            continue;
        std::string_view path = text.substr(0, at);
        std::string_view literal = text.substr(at + sign.size());
        if (!path.starts_with('$'))
            std::swap(path, literal);
        if (!path.starts_with('$'))
            break;
        path.remove_prefix(1);
        Condition::Comparison comparison{take_members(path), literal_type(literal)};
        if (path.empty() && !comparison.literal_type.empty())
            return comparison;
    }
    return std::nullopt;
}

// `rest` is what follows a $ in the condition, and `names` are all the members that the condition names.
void note_path(Condition& condition, std::string_view rest, const MemberNames& names) {
    condition.has_variable |= rest.starts_with('"');
    const std::vector<std::string> members = take_members(rest);
    const std::string_view first = members.empty() ? std::string_view() : members[0];
    const std::string_view second = members.size() < 2 ? std::string_view() : members[1];
    // A path such as $ ? (@.key == "a") goes on in ways that only its names can bound.
    const auto may_reach = [&](std::string_view name) {
        return members.empty() ? !names || names->contains(name) : first == name;
    };

    condition.reads_only_origin &=
        first == "op" || first == "type" || (first == "source" && (second == "schema" || second == "table"));
    condition.reads_key_or_headers |= may_reach("key") || may_reach("headers");
    if (!may_reach("payload") || !condition.columns)
        return;
    if (members.size() >= 2)
        condition.columns->emplace(second);
    else if (names)
        condition.columns->insert(names->begin(), names->end());
    else
        condition.columns.reset();
}

Condition read_condition(const std::string& mode, std::string_view text) {
    Condition condition;
    condition.text = mode + std::string(text);
    condition.comparison = as_comparison(text);
    const MemberNames names = members_named_in(text);
    find_outside_strings(text, [&](std::size_t at) {
        if (text[at] == '$')
            note_path(condition, text.substr(at + 1), names);
        condition.is_printed_exactly &= !is_arithmetic(text.substr(at));
        return false;
    });
    return condition;
}

bool parses_strings(std::string_view path) {
    return find_outside_strings(path, [&](std::size_t at) {
               const std::string_view rest = path.substr(at);
               const bool is_method = rest.size() > 1 && rest[0] == '.' && rest[1] >= 'a' && rest[1] <= 'z';
               return rest.starts_with(" like_regex ") ||
                      (is_method && !rest.starts_with(".type(") && !rest.starts_with(".size(") &&
                       !rest.starts_with(".keyvalue("));
           }) != nowhere;
}

Judgement negated(Judgement judgement) {
    if (judgement.verdict == Verdict::yes || judgement.verdict == Verdict::no)
        judgement.verdict = judgement.verdict == Verdict::yes ? Verdict::no : Verdict::yes;
    return judgement;
}

} // namespace

FilterLogic::FilterLogic(std::string_view path)
    : mode_(path.starts_with("strict ") ? "strict " : ""), reach_{members_named_in(path),
                                                                  parses_strings(path)} {
    parse(path.substr(mode_.size()), 0);
}

bool FilterLogic::reads_column(std::string_view name) const {
    return std::ranges::any_of(conditions_, [&](const Condition& each) { return each.reads_column(name); });
}

std::size_t FilterLogic::parse(std::string_view text, int depth) {
    using Kind = Node::Kind;
    const auto add = [&](Node node) {
        nodes_.push_back(node);
        return nodes_.size() - 1;
    };
    if (depth < deepest) {
        for (const auto& [sign, kind] :
             {std::pair<std::string_view, Kind>(" || ", Kind::disjunction), {" && ", Kind::conjunction}})
            if (const std::size_t at = find_outside_parentheses(text, sign); at != nowhere)
                return add({kind, parse(text.substr(0, at), depth + 1),
                            parse(text.substr(at + sign.size()), depth + 1)});
        if (text.starts_with('!') && is_in_parentheses(text.substr(1)))
            return add({Kind::negation, parse(text.substr(1), depth + 1)});
        if (is_in_parentheses(text))
            return parse(text.substr(1, text.size() - 2), depth + 1);
    }
    conditions_.push_back(read_condition(mode_, text));
    return add({Kind::condition, conditions_.size() - 1});
}

Judgement FilterLogic::judge(const Node& node, const Judge& judge_condition) const {
    if (node.kind == Node::Kind::condition)
        return {judge_condition(conditions_[node.first]), &conditions_[node.first]};
    if (node.kind == Node::Kind::negation)
        return negated(judge(nodes_[node.first], judge_condition));

    // a || b is !(!a && !b).
    const auto as_in_conjunction = [&](Judgement judgement) {
        return node.kind == Node::Kind::disjunction ? negated(judgement) : judgement;
    };
    Judgement least = as_in_conjunction(judge(nodes_[node.first], judge_condition));
    if (least.verdict != Verdict::no)
        if (const Judgement other = as_in_conjunction(judge(nodes_[node.second], judge_condition));
            other.verdict < least.verdict)
            least = other;
    return as_in_conjunction(least);
}

} // namespace outbox
