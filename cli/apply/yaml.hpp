#pragma once

#include "cli/apply/node.hpp"

namespace outbox::cli {

// The documents that are not empty. Takes what read_text_file() gives.
std::vector<Node> parse_yaml(const std::string& text);

} // namespace outbox::cli
