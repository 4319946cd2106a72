#pragma once

#include "cli/apply/publisher_instance.hpp"

namespace outbox::cli {

// A publisher's query that makes the object's messages from `rows`, one SELECT that returns `columns`.
std::string compile_query(const BusinessObject& object, const std::string& rows,
                          const std::vector<std::string>& columns);

} // namespace outbox::cli
