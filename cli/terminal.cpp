#include "cli/terminal.hpp"

#include <cstdio>

#include "cli/connection.hpp"
#include "common/ascii.hpp"
#include "common/error.hpp"

namespace outbox::cli {
namespace {

void print_message(const char* level, std::string_view message) {
    std::fflush(stdout);
    while (!message.empty()) {
        const std::string_view line = message.substr(0, message.find('\n'));
        message.remove_prefix(std::min(line.size() + 1, message.size()));
        const std::string shown = printable(line.substr(line.starts_with('\t')));
        std::fprintf(stderr, "pg_outbox: %s: %s\n", std::exchange(level, "detail"), shown.c_str());
    }
}

} // namespace

std::string printable(std::string_view text) {
    std::string shown;
    for (std::size_t i = 0; i < text.size(); ++i) {
        const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
        const bool is_c1_control = text[i] == '\xc2' && next >= 0x80 && next < 0xa0;
        if (!is_c1_control && !ascii::is_control(text[i])) {
            shown += text[i];
            continue;
        }
        char escape[8];
        std::snprintf(escape, sizeof escape, "\\x%02x", static_cast<unsigned char>(text[i += is_c1_control]));
        shown += escape;
    }
    return shown;
}

void print_error(const std::exception& error) {
    print_message("error", error.what());
    if (const auto* own = dynamic_cast<const Error*>(&error))
        print_message("hint", own->hint());
    if (const auto* server = dynamic_cast<const ServerError*>(&error)) {
        print_message("detail", server->detail);
        print_message("hint", server->hint);
    }
}

void print_warning(std::string_view message) {
    print_message("warning", message);
}

} // namespace outbox::cli
