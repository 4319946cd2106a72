#pragma once

#include "cli/apply/node.hpp"

namespace outbox::cli {

// A Dataphos query with $1 and $2 for {{ .FetchFrom }} and {{ .FetchTo }}, and without its semicolon.
// It keeps its lines.
struct WindowQuery {
    std::string with_text;  // each bound is text in UTC
    std::string with_times; // but is a timestamptz where it is compared as it stands
    int line = 0;           // of its key
    int first_line = 0;

    // Exact for the usual `query: |`.
    int line_at(std::string_view text_before) const;
};

WindowQuery read_window_query(const Node& query);

} // namespace outbox::cli
