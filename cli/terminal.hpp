#pragma once

#include <exception>
#include <string>
#include <string_view>

namespace outbox::cli {

// With control characters as \xNN, so that a name or a message cannot steer the terminal or forge a line.
std::string printable(std::string_view text);

// To standard error, as `pg_outbox: error: ...`, with the detail and hint that the error may have.
void print_error(const std::exception& error);
void print_warning(std::string_view message);

} // namespace outbox::cli
