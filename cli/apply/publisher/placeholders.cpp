#include "cli/apply/publisher/placeholders.hpp"

#include <algorithm>
#include <regex>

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

bool starts_with_sign(std::string_view sql) {
    sql.remove_prefix(std::min(sql.find_first_not_of(" \t\n"), sql.size()));
    return sql.starts_with('+') || (sql.starts_with('-') && !sql.starts_with("--"));
}

// The type's name if `sql` starts like `timestamp {{ .FetchFrom }}`, which is valid only with a literal.
std::string_view literal_type(std::string_view sql) {
    // The matcher recurses for each character.
    constexpr std::size_t reach = 200;
    static const std::regex typed(
        R"((date|timestamp(tz)?\s*(\(\d\))?(\s*with(out)?\s+time\s+zone)?)\s*(?='?\{\{))", std::regex::icase);
    sql = sql.substr(0, reach);
    std::match_results<std::string_view::const_iterator> match;
    return std::regex_search(sql.begin(), sql.end(), match, typed, std::regex_constants::match_continuous)
               ? sql.substr(0, match.length())
               : std::string_view();
}

} // namespace

std::string QueryTemplate::with(const std::vector<std::string>& expressions) const {
    std::string sql = sql_before;
    for (std::size_t i = 0; i < placeholders.size(); ++i)
        sql += expressions[i] + placeholders[i].sql_after;
    return sql;
}

int QueryTemplate::line_at(std::string_view text_before) const {
    return first_line + static_cast<int>(std::ranges::count(text_before, '\n'));
}

QueryTemplate read_query_template(const Node& node) {
    const Text given = node.text();
    QueryTemplate query{"", {}, given.line, node.scalar_line + given.value.ends_with('\n')};
    std::string* sql = &query.sql_before;
    bool has_ended = false;
    int line = query.first_line;
    for (std::string_view rest = given.value; !rest.empty();) {
        const std::string_view type = literal_type(rest);
        rest.remove_prefix(type.size());
        const std::string_view token = first_token(rest);
        rest.remove_prefix(token.size());
        const std::string parameter = is_blank(token) ? "" : parameter_for(token, line);
        if (has_ended && token != ";" && !is_blank(token))
            throw Mistake(line, "the query must be one statement");
        if (!type.empty() && token.starts_with('\''))
            throw Mistake(line, "a placeholder in quotes cannot follow the name of a type",
                          "Take it out of the quotes.");

        const auto breaks = std::ranges::count(token, '\n');
        if (!parameter.empty()) {
            *sql += type.empty() ? "" : "CAST(";
            query.placeholders.push_back({parameter, type.empty() && starts_with_sign(rest),
                                          type.empty() ? "" : " AS " + std::string(type) + ")"});
            sql = &query.placeholders.back().sql_after.append(breaks, '\n');
        } else if (token == ";") {
            has_ended = true;
        } else {
            *sql += token;
        }
        line += static_cast<int>(breaks + std::ranges::count(type, '\n'));
    }
    for (const auto& [parameter, name] : {std::pair{"$1", "FetchFrom"}, std::pair{"$2", "FetchTo"}})
        if (std::ranges::count(query.placeholders, parameter, &Placeholder::parameter) == 0)
            throw Mistake(query.line, std::string("the query does not use {{ .") + name + " }}",
                          "Without both bounds, windows would send the same rows again.");
    sql->erase(sql->find_last_not_of(" \t\n") + 1);
    return query;
}

} // namespace outbox::cli
