#include "decoder/filter/filter_forecast.hpp"

#include "common/error.hpp"

namespace outbox {
namespace {

// The JSON type at a path outside the payload. Empty if there is no such scalar.
std::string_view type_in_envelope(const std::vector<std::string>& path) {
    if (path.size() == 1 && (path[0] == "id" || path[0] == "type" || path[0] == "key" || path[0] == "op"))
        return "string";
    if (path.size() != 2)
        return {};
    if (path[0] == "headers" || (path[0] == "source" && (path[1] == "schema" || path[1] == "table")))
        return "string";
    return path[0] == "source" && (path[1] == "txId" || path[1] == "lsn") ? "number" : "";
}

// Empty if the condition reads none.
std::string lacking_member(const Condition& condition, const EventOutline& outline) {
    for (const auto& [name, type] : outline.members)
        if (type == "lacking" && condition.reads_column(name))
            return name;
    if (outline.lacks_other_members && condition.columns)
        for (const std::string& name : *condition.columns)
            if (!outline.members.contains(name))
                return name;
    return {};
}

// The member that the condition compares with a literal of another type. Empty if there is none.
std::string mistyped_member(const Condition& condition, const EventOutline& outline) {
    if (!condition.comparison)
        return {};
    const auto& [path, literal_type] = *condition.comparison;
    const auto member =
        path.size() == 2 && path[0] == "payload" ? outline.members.find(path[1]) : outline.members.end();
    const bool differs =
        member != outline.members.end() && member->second != "other" && member->second != literal_type;
    return differs ? member->first : "";
}

} // namespace

Forecast foresee(Filter& filter, const EventOutline& outline) {
    const Judgement judgement = filter.logic().judge([&](const Condition& condition) {
        if (!lacking_member(condition, outline).empty())
            return Verdict::lacking;
        if (!mistyped_member(condition, outline).empty())
            return Verdict::unknown;
        const bool needs_type = condition.text.find(R"($."type")") != std::string::npos;
        const bool is_decided = condition.reads_only_origin && !(needs_type && outline.origin.type.empty());
        return is_decided ? filter.verdict_of(condition, outline.origin) : Verdict::open;
    });
    const auto member_of = judgement.verdict == Verdict::lacking ? lacking_member : mistyped_member;
    return {judgement.verdict, member_of(*judgement.cause, outline)};
}

void refuse_undecidable_conditions(const Filter& filter) {
    for (const Condition& condition : filter.logic().conditions()) {
        if (condition.has_variable)
            throw Error(sqlstate::invalid_parameter_value,
                        "filter condition " + condition.text + " has a variable, which nothing sets",
                        "Write the value in its place. The event's members start with \"$.\", as in $.key.");
        if (!condition.comparison)
            continue;
        const std::string type(type_in_envelope(condition.comparison->members));
        if (!type.empty() && type != condition.comparison->literal_type)
            throw Error(
                sqlstate::invalid_parameter_value,
                "filter condition " + condition.text + " compares a " + type + " with a " +
                    std::string(condition.comparison->literal_type) + ", which is neither true nor false",
                type == "string" ? "Put the value in double quotes." : "Write a number without quotes.");
    }
}

} // namespace outbox
