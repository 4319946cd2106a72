#pragma once

#include <optional>

#include "cli/apply/plan.hpp"

// Reads and writes tables, publishers and streams alike, through the extension's views and functions.
namespace outbox::cli {

std::string kind_name(Kind kind);
// Such as `stream shop`.
std::string title(const Object& object);

std::vector<std::string> first_column(const Result& result);
// Those that the current role may connect to.
std::vector<std::string> other_databases(Connection& connection);

// Nothing if there is no such object.
std::optional<Settings> stored_settings(Connection& connection, const Object& object);
// Nothing if `apply` did not make it.
std::optional<std::string> source_of(Connection& connection, const Object& object);

void create(Connection& connection, const Object& object, const Settings& settings);
void alter(Connection& connection, const Object& object, const Settings& changes);
void drop(Connection& connection, const Object& object);
// Sets REPLICA IDENTITY FULL on a table and its partitions. False if that changes nothing.
bool give_full_identity(Connection& connection, const std::string& table);

// Until the end of the scope, names in a user's query mean what they would in that user's psql.
class UsersSearchPath {
public:
    explicit UsersSearchPath(Connection& connection);
    ~UsersSearchPath();

private:
    Connection& connection_;
};

} // namespace outbox::cli
