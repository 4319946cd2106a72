#pragma once

#include <string>
#include <string_view>

namespace outbox {

// At the fastest level: the sender has one thread, and higher ones gain little on JSON.
std::string gzip(std::string_view bytes);

} // namespace outbox
