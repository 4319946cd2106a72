#include "cli/apply/placeholders.hpp"

#include <algorithm>

#include "common/ascii.hpp"
#include "common/spelling.hpp"

namespace outbox::cli {
namespace {

constexpr std::size_t none = std::string_view::npos;

bool is_word_byte(char byte) {
    return ascii::is_alphanumeric(byte) || byte == '_' || static_cast<unsigned char>(byte) > 127;
}

std::size_t end_of(std::string_view sql, std::string_view closing, std::size_t from) {
    const std::size_t found = sql.find(closing, from);
    return found == none ? sql.size() : found + closing.size();
}

std::size_t comment_length(std::string_view sql) {
    std::size_t end = 2;
    for (int depth = 1; depth > 0 && end < sql.size();) {
        const int change = sql.substr(end).starts_with("/*") - sql.substr(end).starts_with("*/");
        depth += change;
        end += change == 0 ? 1 : 2;
    }
    return end;
}

std::size_t escape_string_length(std::string_view sql) {
    std::size_t end = 2;
    while (end < sql.size() && (sql[end] != '\'' || sql.substr(end).starts_with("''")))
        end += sql[end] == '\\' || sql[end] == '\'' ? 2 : 1;
    return end + 1;
}

// Enough of SQL to tell a placeholder and a semicolon from text and comments. The server judges the rest.
std::string_view first_token(std::string_view sql) {
    const std::size_t word_end = std::find_if_not(sql.begin() + 1, sql.end(), is_word_byte) - sql.begin();
    std::size_t length = 1;
    if (sql.starts_with("{{"))
        length = end_of(sql, "}}", 2);
    else if (sql.starts_with("--"))
        length = sql.find('\n');
    else if (sql.starts_with("/*"))
        length = comment_length(sql);
    else if (ascii::starts_with_ignoring_case(sql, "e'"))
        length = escape_string_length(sql);
    else if (sql[0] == '\'' || sql[0] == '"')
        length = end_of(sql, sql.substr(0, 1), 1);
    else if (sql[0] == '$' && sql.substr(word_end).starts_with('$'))
        length = end_of(sql, sql.substr(0, word_end + 1), word_end + 1);
    else if (is_word_byte(sql[0]))
        length = std::find_if(sql.begin(), sql.end(), [](char c) { return !is_word_byte(c) && c != '$'; }) -
                 sql.begin();
    return sql.substr(0, length);
}

bool is_blank(std::string_view token) {
    return token.find_first_not_of(" \t\n") == none || token.starts_with("--") || token.starts_with("/*");
}

// "$1" or "$2" for a placeholder, with or without quotes around it, and otherwise nothing.
std::string parameter_for(std::string_view token, int line) {
    std::string packed(token);
    std::erase_if(packed, [](char c) { return c == ' ' || c == '\t' || c == '\n' || c == '-'; });
    if (packed == "{{.FetchFrom}}" || packed == "'{{.FetchFrom}}'")
        return "$1";
    if (packed == "{{.FetchTo}}" || packed == "'{{.FetchTo}}'")
        return "$2";
    if (token.starts_with("{{"))
        throw Mistake(line, "unknown placeholder " + in_quotes(token.substr(0, token.find('\n'))),
                      "There are {{ .FetchFrom }} and {{ .FetchTo }}.");
    if (packed.find("{{.Fetch") != none)
        throw Mistake(line, "a placeholder is inside other text",
                      "Take it out of the quotes, and join with ||.");
    return {};
}

bool takes_comparand(std::string_view token) {
    return token == "<" || token == ">" || token == "=" || ascii::equals_ignoring_case(token, "between") ||
           ascii::equals_ignoring_case(token, "and");
}

bool starts_with_comparison(std::string_view sql) {
    const std::size_t first = sql.find_first_not_of(" \t\n");
    return first != none && (sql[first] == '<' || sql[first] == '>');
}

} // namespace

int WindowQuery::line_at(std::string_view text_before) const {
    return first_line + static_cast<int>(std::ranges::count(text_before, '\n'));
}

WindowQuery read_window_query(const Node& node) {
    const Text given = node.text();
    WindowQuery query{"", "", given.line, node.scalar_line + given.value.ends_with('\n')};
    std::string used;
    std::string_view previous;
    int line = query.first_line;
    for (std::string_view rest = given.value; !rest.empty();) {
        const std::string_view token = first_token(rest);
        rest.remove_prefix(token.size());
        const int breaks = static_cast<int>(std::ranges::count(token, '\n'));
        const std::string parameter = is_blank(token) ? "" : parameter_for(token, line);
        if (previous == ";" && token != ";" && !is_blank(token))
            throw Mistake(line, "the query must be one statement");

        if (!parameter.empty()) {
            if (ascii::starts_with_ignoring_case(previous, "timestamp"))
                throw Mistake(line, "a placeholder cannot follow the name of a type",
                              "Write {{ .FetchFrom }}::timestamp.");
            // Both bounds lose their fractions alike, so windows still meet.
            const std::string text =
                "pg_catalog.to_char(" + parameter + " AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS')";
            query.with_text.append(text).append(breaks, '\n');
            const bool is_compared = takes_comparand(previous) || starts_with_comparison(rest);
            query.with_times.append(is_compared ? "(" + text + " || '+00')::timestamptz" : text)
                .append(breaks, '\n');
            used += parameter;
        } else if (token != ";") {
            query.with_text += token;
            query.with_times += token;
        }
        previous = is_blank(token) ? previous : token;
        line += breaks;
    }
    for (const auto& [parameter, name] : {std::pair{"$1", "FetchFrom"}, std::pair{"$2", "FetchTo"}})
        if (used.find(parameter) == none)
            throw Mistake(query.line, std::string("the query does not use {{ .") + name + " }}",
                          "Without both bounds, windows would send the same rows again.");
    for (std::string* text : {&query.with_text, &query.with_times})
        text->erase(text->find_last_not_of(" \t\n") + 1);
    return query;
}

} // namespace outbox::cli
