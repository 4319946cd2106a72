#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "decoder/filter/filter_document.hpp"

// A filter as conditions joined by &&, || and !, so that it can be judged without all of an event: before
// there is one, or when the event lacks a column. jsonpath alone would take a lacking column for a mismatch.
namespace outbox {

// What is known of a result. A conjunction has the first of these that one of its operands has.
enum class Verdict : std::uint8_t {
    no,
    lacking, // it depends on something that the event lacks
    open,    // it depends on the event
    unknown, // jsonpath's third value, as from comparing a string with a number
    yes,
};

// A comparison, an exists() or the like. All text is in the database's encoding.
struct Condition {
    // Such as $.payload.total > 0: a chain of members, and a literal that is not null.
    struct Comparison {
        std::vector<std::string> members;
        std::string_view literal_type; // string, number or boolean
    };

    bool reads_column(std::string_view name) const { return !columns || columns->contains(name); }
    // Whether it reads what a truncate lacks.
    bool reads_row() const { return reads_key_or_headers || !columns || !columns->empty(); }

    std::string text;
    // False if `text` may not mean what the condition does: the server prints (a - b).abs() as a - b.abs().
    bool is_printed_exactly = true;
    MemberNames columns{std::in_place}; // the members of the payload that it may read
    bool reads_key_or_headers = false;
    bool reads_only_origin = true; // op, type, and the source's schema and table
    bool has_variable = false;
    std::optional<Comparison> comparison;
};

struct Judgement {
    Verdict verdict = Verdict::open;
    const Condition* cause = nullptr; // one that has this verdict, or its opposite under a !
};

class FilterLogic {
public:
    using Judge = std::function<Verdict(const Condition&)>;

    // `path` is a predicate as the server prints it.
    explicit FilterLogic(std::string_view path);

    const std::vector<Condition>& conditions() const { return conditions_; }
    const FilterReach& reach() const { return reach_; }
    bool reads_column(std::string_view name) const;
    // Asks only for the conditions that can still change the result.
    Judgement judge(const Judge& judge_condition) const { return judge(nodes_.back(), judge_condition); }

private:
    struct Node {
        enum class Kind : std::uint8_t { condition, conjunction, disjunction, negation };

        Kind kind;
        std::size_t first; // in conditions_ for a condition, and else in nodes_
        std::size_t second = 0;
    };

    std::size_t parse(std::string_view text, int depth);
    Judgement judge(const Node& node, const Judge& judge_condition) const;

    std::string mode_; // "strict ", or nothing
    FilterReach reach_;
    std::vector<Condition> conditions_;
    std::vector<Node> nodes_; // the root is the last
};

} // namespace outbox
