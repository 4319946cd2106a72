#pragma once

#include <string>
#include <string_view>

#include "sender/config/secret.hpp"

// Keeps other people's text from changing what a request means.
namespace outbox {

bool is_header_name(std::string_view name);
// The request's framing depends on it, so no option may set it.
bool is_protocol_header(std::string_view name);
// Servers and proxies act on it, so no event may set it.
bool is_reserved_header(std::string_view name);

// Both leave valid text as it is, and percent-encode any other as a whole.
std::string safe_header_name(std::string_view name);
std::string safe_header_value(std::string_view value);

// Throws Error if the secret cannot be read, or a header cannot hold it.
const std::string& header_secret(std::string_view option, Secret& secret);

} // namespace outbox
