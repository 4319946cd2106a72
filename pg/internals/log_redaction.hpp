#pragma once

// Keeps a sink's secrets out of the server's log. One that is given as a literal is part of the statement's
// text, which the server logs with any error, and under log_statement or log_min_duration_statement.
//
// The text itself has to be searched: log_statement writes it before any hook has seen a parse tree, and a
// statement with a syntax error or malformed JSON never gets one. The hook also edits the report, where the
// server only promises that it may suppress it. Suppressing would hide the error.
namespace outbox::pg::log_redaction {

// From _PG_init.
void install();

// The current statement sets a sink's options, whatever its text says. Hides it from the log, and from
// pg_stat_activity.
void hide_current_statement();

} // namespace outbox::pg::log_redaction
