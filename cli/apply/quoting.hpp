#pragma once

#include <map>
#include <string>
#include <string_view>

// For a publisher's query, the one statement that cannot take a user's text as parameters, and for JSON.
namespace outbox::cli {

std::string sql_identifier(std::string_view name);
// Whatever standard_conforming_strings says.
std::string sql_literal(std::string_view text);

std::string json_object(const std::map<std::string, std::string>& strings);

// Adds to a list.
void append(std::string& list, std::string_view item, std::string_view separator = ", ");

} // namespace outbox::cli
