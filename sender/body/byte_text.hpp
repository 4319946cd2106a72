#pragma once

#include <optional>
#include <string>
#include <string_view>

// Bytes that options give as text.
namespace outbox {

// Nothing if it is malformed. The padding is optional, and line breaks are ignored.
std::optional<std::string> from_base64(std::string_view text);

inline const unsigned char* as_bytes(std::string_view text) {
    return reinterpret_cast<const unsigned char*>(text.data());
}

} // namespace outbox
