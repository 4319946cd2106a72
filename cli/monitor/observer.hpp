#pragma once

#include <chrono>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "cli/connection.hpp"

namespace outbox::cli {

using Json = nlohmann::ordered_json;

// Takes snapshots of a server, which are what `status --json` prints (docs/monitoring.md).
//
// It connects anew each time, so a restart needs no recovery and DROP DATABASE finds no idle session.
class Observer {
public:
    Observer(Connector& connector, std::string max_lag);

    // What goes wrong with the server is part of the snapshot. Throws Error only if `max_lag` is not valid.
    Json observe();

private:
    using Clock = std::chrono::steady_clock;
    struct Delivered {
        Clock::time_point at;
        double count;
    };

    struct Database {
        std::string name;
        bool is_at_work = false; // it has a slot or a worker of pg_outbox
    };

    Connection first_connection();
    std::vector<Database> list_other_databases(Connection& connection);
    void observe_server(Json& snapshot);
    void observe_database(Connection& connection, Json& snapshot);
    void add_rates(Json& streams);

    Connector& connector_;
    std::string max_lag_;
    std::set<std::string> with_extension_;
    std::map<std::string, Clock::time_point> without_extension_; // and when to look again
    std::map<std::string, Delivered> delivered_;                 // by slot
};

// For a server that tells nothing.
Json unreachable_snapshot(const std::string& cause);

// Empty for null.
std::string text_of(const Json& value);
// Whatever is not UTF-8, as libpq's own messages may be, is replaced.
std::string serialized(const Json& value, int indent = -1);

} // namespace outbox::cli
