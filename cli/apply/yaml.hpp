#pragma once

#include "cli/apply/node.hpp"

namespace outbox::cli {

// The documents that are not empty. Takes a file's bytes as they are.
std::vector<Node> parse_yaml(const std::string& bytes);

} // namespace outbox::cli
