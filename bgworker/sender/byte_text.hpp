#pragma once

#include <optional>
#include <string>
#include <string_view>

// Bytes that options give as text. Each function returns nothing if the text is malformed.
namespace outbox {

// The padding is optional, and line breaks are ignored.
std::optional<std::string> from_base64(std::string_view text);
std::optional<std::string> from_hex(std::string_view text);

inline const unsigned char* as_bytes(std::string_view text) {
    return reinterpret_cast<const unsigned char*>(text.data());
}

} // namespace outbox
