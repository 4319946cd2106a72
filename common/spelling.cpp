#include "common/spelling.hpp"

#include <algorithm>
#include <numeric>

namespace outbox {
namespace {

std::size_t edit_distance(std::string_view from, std::string_view to) {
    std::vector<std::size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : from) {
        std::size_t diagonal = row[0]++;
        for (std::size_t i = 1; i < row.size(); ++i) {
            const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
            diagonal = row[i];
            row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
        }
    }
    return row.back();
}

} // namespace

std::string_view nearest_name(std::string_view name, const std::vector<std::string_view>& candidates) {
    constexpr std::size_t longest_compared = 128;
    name = name.substr(0, longest_compared);

    std::string_view nearest;
    std::size_t fewest = std::string_view::npos;
    for (const std::string_view candidate : candidates) {
        const std::size_t edits = edit_distance(name, candidate);
        if (edits < fewest) {
            fewest = edits;
            nearest = candidate;
        }
    }
    return nearest;
}

Error unknown_name(std::string_view what, std::string_view name, const std::vector<std::string_view>& valid) {
    constexpr std::size_t most_listed = 24;
    std::string hint =
        valid.empty() ? "There are none." : "Did you mean " + in_quotes(nearest_name(name, valid)) + "?";
    if (valid.size() > 1 && valid.size() <= most_listed) {
        std::string_view separator = " Valid names are: ";
        for (const std::string_view candidate : valid)
            hint.append(std::exchange(separator, ", ")).append(candidate);
        hint += '.';
    }
    return {sqlstate::invalid_parameter_value, "unknown " + std::string(what) + " " + in_quotes(name), hint};
}

std::string in_quotes(std::string_view text) {
    return std::string(1, '"').append(text).append(1, '"');
}

} // namespace outbox
