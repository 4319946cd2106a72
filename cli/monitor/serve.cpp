// pg_outbox serve. One thread looks at the server, and requests get what it last saw, so that no number of
// them adds load to the database.
#include <csignal>
#include <iostream>
#include <mutex>
#include <thread>

#include <httplib.h>

#include "cli/commands.hpp"
#include "cli/monitor/history.hpp"
#include "cli/monitor/metrics.hpp"
#include "cli/monitor/page.hpp"
#include "cli/terminal.hpp"
#include "common/error.hpp"
#include "common/text.hpp"

namespace outbox::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Answers {
    Answers(const Json& snapshot, Json with_history, double interval_seconds)
        : is_healthy(snapshot["health"] == "ok" || snapshot["health"] == "warning"),
          health(serialized({{"health", snapshot["health"]}, {"problems", snapshot["problems"]}}, 2) + "\n"),
          metrics(cli::metrics(snapshot)) {
        with_history["interval_seconds"] = interval_seconds;
        with_history["history_seconds"] = interval_seconds * History::most_samples;
        state = serialized(with_history);
    }

    bool is_healthy;
    std::string health;
    std::string metrics;
    std::string state;
    Clock::time_point made_at = Clock::now();
};

class LatestAnswers {
public:
    explicit LatestAnswers(double interval_seconds) : interval_seconds_(interval_seconds) {}

    void set(const Json& snapshot) {
        auto answers =
            std::make_shared<const Answers>(snapshot, history_.extend(snapshot), interval_seconds_);
        const std::lock_guard lock(mutex_);
        answers_ = std::move(answers);
    }

    // A server that hangs must not go on looking healthy.
    std::shared_ptr<const Answers> get() const {
        const Seconds patience(2 * interval_seconds_ + 20);
        const std::lock_guard lock(mutex_);
        if (Clock::now() - answers_->made_at < patience)
            return answers_;
        const Json silence = unreachable_snapshot("the server has stopped answering");
        return std::make_shared<const Answers>(silence, History().extend(silence), interval_seconds_);
    }

private:
    double interval_seconds_;
    History history_;
    mutable std::mutex mutex_;
    std::shared_ptr<const Answers> answers_;
};

struct Address {
    std::string host;
    std::string port;

    // HOST, HOST:PORT, [IPV6] or [IPV6]:PORT.
    explicit Address(const std::string& text) : host(text) {
        if (const std::size_t colon = text.rfind(':'); colon != std::string::npos && !text.ends_with(']')) {
            host = text.substr(0, colon);
            port = text.substr(colon + 1);
        }
        if (host.starts_with('[') && host.ends_with(']'))
            host = host.substr(1, host.size() - 2);
    }

    bool is_loopback() const {
        const bool is_numeric = host.find_first_not_of("0123456789.") == std::string::npos;
        return host == "localhost" || host == "::1" || (is_numeric && host.starts_with("127."));
    }
};

// Returns the port, which the system chooses if it is 0.
int bind_to(httplib::Server& server, const std::string& text) {
    const Address address(text);
    const int port = parse_number<int>(address.port).value_or(-1);
    if (address.host.empty() || port < 0 || port > UINT16_MAX)
        throw Error(sqlstate::invalid_parameter_value, "invalid --listen \"" + text + "\"",
                    "Write it as 127.0.0.1:9478, [::1]:9478 or, for every interface, 0.0.0.0:9478.");

    // The library's SO_REUSEPORT would let a second process take half of the requests.
    server.set_socket_options([](int socket) {
        const int yes = 1;
        setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    });
    const int bound = port == 0                                 ? server.bind_to_any_port(address.host)
                      : server.bind_to_port(address.host, port) ? port
                                                                : -1;
    if (bound < 0)
        throw Error(
            sqlstate::system_error, "could not listen on " + text,
            "The port may be in use, or the address not this machine's. Choose another with --listen.");
    return bound;
}

void add_routes(httplib::Server& server, const LatestAnswers& latest, bool is_local) {
    using httplib::Request;
    using httplib::Response;
    using Handled = httplib::Server::HandlerResponse;
    constexpr int forbidden = 403;
    constexpr int method_not_allowed = 405;
    constexpr int unavailable = 503;

    server.set_default_headers({{"Cache-Control", "no-store"},
                                {"X-Content-Type-Options", "nosniff"},
                                {"Content-Security-Policy", page_policy()}});
    server.set_pre_routing_handler([=](const Request& request, Response& response) {
        if (request.method != "GET" && request.method != "HEAD") {
            response.status = method_not_allowed;
            response.set_header("Allow", "GET, HEAD");
            return Handled::Handled;
        }
        // Any web site can make its own name resolve to the loopback address.
        if (is_local && request.has_header("Host") &&
            !Address(request.get_header_value("Host")).is_loopback()) {
            response.status = forbidden;
            response.set_content("On a loopback address, the Host must be localhost or such an address.\n",
                                 "text/plain");
            return Handled::Handled;
        }
        return Handled::Unhandled;
    });
    server.Get("/", [html = page_html()](const Request&, Response& response) {
        response.set_content(html, "text/html; charset=utf-8");
    });
    // With a charset, the library leaves JSON uncompressed. Its Brotli is slow.
    server.Get("/state", [&](const Request&, Response& response) {
        response.set_content(latest.get()->state, "application/json; charset=utf-8");
    });
    server.Get("/metrics", [&](const Request&, Response& response) {
        response.set_content(latest.get()->metrics, "text/plain; version=0.0.4; charset=utf-8");
    });
    server.Get("/health", [&](const Request&, Response& response) {
        const std::shared_ptr<const Answers> answers = latest.get();
        if (!answers->is_healthy)
            response.status = unavailable;
        response.set_content(answers->health, "application/json; charset=utf-8");
    });
}

// The first process of a container ignores signals that it does not handle. There is nothing to save.
void exit_on_signals() {
    for (const int number : {SIGINT, SIGTERM})
        std::signal(number, [](int) { _exit(exit_status::success); });
}

} // namespace

int run_serve(Connector& connector, const ServeOptions& options) {
    exit_on_signals();
    httplib::Server server;
    const int port = bind_to(server, options.listen);
    Observer observer(connector, options.max_lag);
    LatestAnswers latest(options.interval_seconds);
    bool was_reachable = true;
    const auto look = [&] {
        const Json snapshot = observer.observe();
        const bool is_reachable = snapshot["health"] != "unreachable";
        if (std::exchange(was_reachable, is_reachable) != is_reachable)
            print_warning(is_reachable ? "the server answers again"
                                       : text_of(snapshot["problems"][0]["message"]));
        latest.set(snapshot);
    };
    look();

    const bool is_local = Address(options.listen).is_loopback();
    if (!is_local)
        print_warning("anyone who can reach " + options.listen + " can read names, counts and errors");
    add_routes(server, latest, is_local);
    server.set_keep_alive_max_count(1); // an idle connection would hold one of the few threads
    std::thread([&] {
        server.listen_after_bind();
        print_error(std::runtime_error("could not accept connections"));
        _exit(exit_status::failure);
    }).detach();
    std::cout << "Listening on http://" << options.listen.substr(0, options.listen.rfind(':')) << ":" << port
              << "/\n"
              << std::flush;

    for (;;) {
        std::this_thread::sleep_for(Seconds(options.interval_seconds));
        try {
            look();
        } catch (const std::exception& error) {
            latest.set(unreachable_snapshot(error.what()));
        }
    }
}

} // namespace outbox::cli
