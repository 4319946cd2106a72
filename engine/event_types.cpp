#include "engine/event_types.hpp"

#include <algorithm>
#include <array>

#include "common/error.hpp"
#include "common/spelling.hpp"

namespace outbox {

std::string expand_event_type(std::string_view event_type, Op op) {
    constexpr std::array<std::string_view, op_count> participles = {"created", "updated", "deleted",
                                                                    "snapshot", "truncated"};
    constexpr std::string_view placeholder = "{op}";
    std::string expanded(event_type);
    for (std::size_t at = 0; (at = expanded.find(placeholder, at)) != std::string::npos;)
        expanded.replace(at, placeholder.size(), participles[static_cast<std::size_t>(op)]);
    return expanded;
}

bool glob_matches(std::string_view pattern, std::string_view text) {
    // Only the latest star ever has to take more, so there is no recursion.
    std::size_t star = std::string_view::npos;
    std::size_t star_end = 0;
    std::size_t p = 0;
    for (std::size_t t = 0; t < text.size();) {
        if (p < pattern.size() && pattern[p] == '*') {
            if (p + 1 == pattern.size())
                return true;
            star = p++;
            star_end = t;
        } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == text[t])) {
            ++p;
            ++t;
        } else if (star != std::string_view::npos) {
            p = star + 1;
            t = ++star_end;
        } else {
            return false;
        }
    }
    return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

EventTypePatterns::EventTypePatterns(std::string_view list) {
    constexpr std::string_view separators = ", \t{}\"";
    patterns_.clear();
    for (std::size_t end = 0, start = 0;
         (start = list.find_first_not_of(separators, end)) != std::string_view::npos;) {
        end = list.find_first_of(separators, start);
        patterns_.emplace_back(list.substr(start, end - start));
    }
    if (patterns_.empty())
        throw Error(sqlstate::invalid_parameter_value,
                    "event_types " + in_quotes(list) + " names no event type",
                    "List patterns such as order.*,payment.received.");
}

bool EventTypePatterns::match(std::string_view event_type) const {
    return std::any_of(patterns_.begin(), patterns_.end(),
                       [&](const std::string& pattern) { return glob_matches(pattern, event_type); });
}

bool EventTypePatterns::includes(const EventTypePatterns& other) const {
    return std::ranges::all_of(other.patterns_, [&](const std::string& pattern) {
        return std::ranges::count(patterns_, pattern) > 0;
    });
}

std::string EventTypePatterns::text() const {
    std::string text;
    for (const std::string& pattern : patterns_)
        text.append(text.empty() ? "" : ",").append(pattern);
    return text;
}

} // namespace outbox
