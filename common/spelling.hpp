#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/error.hpp"

namespace outbox {

// The candidate that takes the fewest edits to reach; empty if there is none.
std::string_view nearest_name(std::string_view name, const std::vector<std::string_view>& candidates);

// `unknown <what> "<name>"`, with the nearest valid name as its hint.
Error unknown_name(std::string_view what, std::string_view name, const std::vector<std::string_view>& valid);

std::string in_quotes(std::string_view text);

} // namespace outbox
