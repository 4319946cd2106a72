#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/buffer.hpp"

namespace outbox {

// Which bytes are left as they are.
enum class Unescaped : std::uint8_t {
    uri_component, // letters, digits and -._~
    header_value,  // visible ASCII but " and %, as the CloudEvents HTTP binding has it
};

void write_percent_encoded(Buffer& out, std::string_view text, Unescaped unescaped);
std::string percent_encoded(std::string_view text, Unescaped unescaped);

} // namespace outbox
