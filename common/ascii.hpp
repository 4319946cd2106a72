#pragma once

#include <algorithm>
#include <string_view>

// Character classes for protocols. Those of <cctype> follow the server's locale.
namespace outbox::ascii {

constexpr bool is_digit(char byte) {
    return byte >= '0' && byte <= '9';
}

constexpr bool is_lower(char byte) {
    return byte >= 'a' && byte <= 'z';
}

constexpr char to_lower(char byte) {
    return byte >= 'A' && byte <= 'Z' ? static_cast<char>(byte - 'A' + 'a') : byte;
}

constexpr bool is_letter(char byte) {
    return is_lower(to_lower(byte));
}

constexpr bool is_alphanumeric(char byte) {
    return is_letter(byte) || is_digit(byte);
}

constexpr bool is_hex_digit(char byte) {
    return is_digit(byte) || (to_lower(byte) >= 'a' && to_lower(byte) <= 'f');
}

constexpr bool is_visible(char byte) {
    return byte > ' ' && byte <= '~';
}

constexpr bool is_control(char byte) {
    return static_cast<unsigned char>(byte) < ' ' || byte == '\x7f';
}

constexpr bool equals_ignoring_case(std::string_view left, std::string_view right) {
    return std::ranges::equal(left, right, {}, to_lower, to_lower);
}

constexpr bool starts_with_ignoring_case(std::string_view text, std::string_view prefix) {
    return equals_ignoring_case(text.substr(0, prefix.size()), prefix);
}

} // namespace outbox::ascii
