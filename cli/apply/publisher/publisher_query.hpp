#pragma once

#include "cli/apply/publisher/publisher_instance.hpp"
#include "cli/apply/publisher/window_query.hpp"

namespace outbox::cli {

// A publisher's query that makes the object's messages from `rows`.
std::string compile_query(const BusinessObject& object, const WindowQuery& rows);

} // namespace outbox::cli
