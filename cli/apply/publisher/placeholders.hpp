#pragma once

#include "cli/apply/node.hpp"

namespace outbox::cli {

struct Placeholder {
    std::string parameter;   // $1 for {{ .FetchFrom }}, $2 for {{ .FetchTo }}
    bool starts_sum = false; // + or - follows
    std::string sql_after;   // up to the next one
};

// A Dataphos query, split at its placeholders and without its semicolon. It keeps its lines.
struct QueryTemplate {
    std::string sql_before; // up to the first placeholder
    std::vector<Placeholder> placeholders;
    int line = 0; // of its key
    int first_line = 0;

    // The query with an SQL expression for each placeholder.
    std::string with(const std::vector<std::string>& expressions) const;
    // Exact for the usual `query: |`.
    int line_at(std::string_view text_before) const;
};

QueryTemplate read_query_template(const Node& query);

} // namespace outbox::cli
