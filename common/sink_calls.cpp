#include "common/sink_calls.hpp"

#include <algorithm>

#include "common/ascii.hpp"

namespace outbox {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;

bool is_in_word(char byte) {
    return ascii::is_alphanumeric(byte) || byte == '_' || static_cast<unsigned char>(byte) > 127;
}

// The length of "create_sink(" or its like at the start of `text`, or 0.
std::size_t call_length(std::string_view text) {
    for (const std::string_view name : {"create_sink", "alter_sink"}) {
        if (!ascii::starts_with_ignoring_case(text, name))
            continue;
        const std::size_t opening = text.find_first_not_of("\" \t\r\n", name.size());
        // Hints name a function as create_sink().
        if (opening != nowhere && text[opening] == '(' && !text.substr(opening).starts_with("()"))
            return opening + 1;
    }
    return 0;
}

// The length of the comment that starts `text`, or 0.
std::size_t comment_length(std::string_view text) {
    if (text.starts_with("--"))
        return std::min(text.find_first_of("\r\n"), text.size());
    if (!text.starts_with("/*"))
        return 0;
    std::size_t at = 2;
    for (int depth = 1; depth > 0 && at < text.size();) {
        const int step = text.substr(at).starts_with("/*") ? 1 : text.substr(at).starts_with("*/") ? -1 : 0;
        depth += step;
        at += step != 0 ? 2 : 1;
    }
    return at;
}

// Where the string or quoted name ends that starts at `at`; just after `at` if none does.
std::size_t end_of_quoted(std::string_view sql, std::size_t at) {
    std::string_view delimiter = sql.substr(at, 1);
    if (delimiter == "$" && (at == 0 || !is_in_word(sql[at - 1]))) {
        const auto* closing = std::find_if_not(sql.begin() + at + 1, sql.end(), is_in_word);
        if (closing == sql.end() || *closing != '$')
            return at + 1;
        delimiter = {sql.begin() + at, closing + 1};
    } else if (delimiter != "'" && delimiter != "\"") {
        return at + 1;
    }
    const std::size_t end = sql.find(delimiter, at + delimiter.size());
    // Whether a backslash escapes the quote depends on settings, so nothing after it is taken for a comment.
    if (end == nowhere || (delimiter == "'" && sql[end - 1] == '\\'))
        return sql.size();
    return end + delimiter.size();
}

} // namespace

std::optional<std::size_t> find_sink_arguments(std::string_view sql) {
    std::size_t unquoted_from = 0;
    for (std::size_t at = 0; at < sql.size(); ++at) {
        if (const std::size_t length = call_length(sql.substr(at)))
            return at + length;
        if (at < unquoted_from)
            continue;
        if (const std::size_t length = comment_length(sql.substr(at)))
            at += length - 1;
        else
            unquoted_from = end_of_quoted(sql, at);
    }
    return std::nullopt;
}

} // namespace outbox
