#include "pg/internals/log_redaction.hpp"

#include "common/sink_calls.hpp"
#include "pg/server.hpp"

extern "C" {
#include "access/xact.h"
#include "pgstat.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
}

namespace outbox::pg::log_redaction {
namespace {

emit_log_hook_type next_hook = nullptr;

// The start of the last statement that got as far as setting a sink's options, perhaps in a superuser's
// SECURITY DEFINER function.
TimestampTz setting_options_since = 0;

// Only a superuser can set a sink's options, so nobody else gets to hide a statement by mentioning one.
std::optional<std::size_t> secrets_in(const char* text) {
    if (text == nullptr || strcmp(GetConfigOption("is_superuser", false, false), "on") != 0)
        return std::nullopt;
    return find_sink_arguments(text);
}

void cut_at(char* rest) {
    if (rest != nullptr)
        strlcpy(rest, "...", strlen(rest) + 1);
}

// The client still gets the detail and the context, which quote parameters, inner statements and malformed
// JSON.
void hide_secrets(ErrorData& report) {
    // Statement logging puts the text in the message.
    const std::optional<std::size_t> in_message =
        report.hide_stmt ? secrets_in(report.message) : std::nullopt;
    const std::optional<std::size_t> in_statement = secrets_in(debug_query_string);
    const bool has_set_options =
        setting_options_since != 0 && setting_options_since == GetCurrentStatementStartTimestamp();
    if (!in_message && !in_statement && !has_set_options && !secrets_in(report.context))
        return;

    if (in_message)
        cut_at(report.message + *in_message);
    if (in_statement && !report.hide_stmt && report.elevel >= log_min_error_statement)
        report.detail_log = psprintf("The statement, up to where it may hold a secret: %.*s...",
                                     static_cast<int>(*in_statement), debug_query_string);
    else if (report.detail != nullptr)
        report.detail_log = pstrdup("Left out, because it may quote a secret.");
    report.hide_ctx = true;
    report.hide_stmt = true;
    report.internalquery = nullptr;
    if (report.sqlerrcode == ERRCODE_SYNTAX_ERROR && report.message != nullptr)
        cut_at(strchr(report.message, '"'));
}

void before_logging(ErrorData* report) {
    hide_secrets(*report);
    if (next_hook != nullptr)
        next_hook(report);
}

} // namespace

void install() {
    next_hook = std::exchange(emit_log_hook, before_logging);
}

// pg_monitor can read a session's latest statement for as long as the session then idles.
void hide_current_statement() {
    setting_options_since = GetCurrentStatementStartTimestamp();
    pgstat_report_activity(STATE_RUNNING, "<a statement that sets the options of a pg_outbox sink>");
}

} // namespace outbox::pg::log_redaction
