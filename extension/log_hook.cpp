// A secret given as a literal is part of the statement's text, which the server logs with any error,
// and under log_statement or log_min_duration_statement.
#include "extension/hooks.hpp"
#include "pg/server.hpp"

extern "C" {
#include "tcop/tcopprot.h"
#include "utils/guc.h"
}

namespace outbox {
namespace {

emit_log_hook_type next_hook = nullptr;

// Where the arguments of the first such call start, or nullptr.
char* find_sink_call(const char* text) {
    for (const char* at = text; at != nullptr && (at = strcasestr(at, "_sink")) != nullptr; ++at) {
        const auto follows = [&](std::string_view verb) {
            return static_cast<std::size_t>(at - text) >= verb.size() &&
                   pg_strncasecmp(at - verb.size(), verb.data(), verb.size()) == 0;
        };
        const char* after = at + strlen("_sink");
        after += strspn(after, "\" \t\r\n");
        if ((follows("create") || follows("alter")) && *after == '(' && after[1] != ')')
            return const_cast<char*>(after + 1);
    }
    return nullptr;
}

void cut_at(char* rest) {
    if (rest != nullptr)
        strlcpy(rest, "...", strlen(rest) + 1);
}

void hide_secrets(ErrorData* report) {
    // Statement logging puts the text in the message. Only a superuser can set a sink's options, so
    // nobody else gets to hide a statement from it by mentioning one.
    char* logged_arguments = report->hide_stmt ? find_sink_call(report->message) : nullptr;
    if (logged_arguments != nullptr && strcmp(GetConfigOption("is_superuser", false, false), "on") == 0)
        cut_at(logged_arguments);

    if (logged_arguments != nullptr || find_sink_call(debug_query_string) != nullptr ||
        find_sink_call(report->context) != nullptr) {
        // These quote parameters, inner statements and malformed JSON. The client still gets the first two.
        if (report->detail != nullptr)
            report->detail_log = pstrdup("Left out, because it may quote a secret.");
        report->hide_ctx = true;
        report->hide_stmt = true;
        report->internalquery = nullptr;
        if (report->sqlerrcode == ERRCODE_SYNTAX_ERROR && report->message != nullptr)
            cut_at(strchr(report->message, '"'));
    }
    if (next_hook != nullptr)
        next_hook(report);
}

} // namespace

void install_log_hook() {
    next_hook = std::exchange(emit_log_hook, hide_secrets);
}

} // namespace outbox
