// pg_outbox status
#include <cstdlib>
#include <iostream>
#include <thread>

#include <unistd.h>

#include "cli/commands.hpp"
#include "cli/monitor/observer.hpp"
#include "cli/monitor/report.hpp"

namespace outbox::cli {
namespace {

bool is_set(const char* variable) {
    const char* value = std::getenv(variable);
    return value != nullptr && *value != '\0';
}

bool writes_to_screen() {
    const char* terminal = std::getenv("TERM");
    return isatty(STDOUT_FILENO) == 1 && terminal != nullptr && std::string_view(terminal) != "dumb";
}

int exit_status_of(const Json& snapshot, bool strict) {
    const Json& health = snapshot["health"];
    if (health == "unreachable")
        return exit_status::no_connection;
    return health == "error" || (strict && health == "warning") ? exit_status::failure : exit_status::success;
}

} // namespace

int run_status(Connector& connector, const StatusOptions& options) {
    constexpr const char* clear_screen = "\033[H\033[J";
    const bool is_screen = writes_to_screen();
    const ReportStyle style = {.colours = is_screen && !is_set("NO_COLOR"), .rates = options.watch};
    Observer observer(connector, options.max_lag);
    for (;;) {
        const Json snapshot = observer.observe();
        if (options.json)
            std::cout << serialized(snapshot, options.watch ? -1 : 2) << '\n';
        else if (options.watch)
            std::cout << (is_screen ? clear_screen : "") << report(snapshot, style)
                      << (is_screen ? "" : "\n");
        else
            std::cout << report(snapshot, style);
        if (!std::cout.flush())
            throw std::runtime_error("could not write to standard output");
        if (!options.watch)
            return exit_status_of(snapshot, options.strict);
        std::this_thread::sleep_for(std::chrono::duration<double>(options.interval_seconds));
    }
}

} // namespace outbox::cli
