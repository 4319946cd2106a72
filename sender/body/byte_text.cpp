#include "sender/body/byte_text.hpp"

#include <algorithm>

#include <openssl/evp.h>

#include "common/ascii.hpp"

namespace outbox {

std::optional<std::string> from_base64(std::string_view text) {
    std::string digits(text);
    std::erase_if(digits, [](char byte) { return byte == '\n' || byte == '\r'; });
    digits.resize(digits.find_last_not_of('=') + 1);
    const auto is_digit = [](char byte) {
        return ascii::is_alphanumeric(byte) || byte == '+' || byte == '/';
    };
    if (digits.size() % 4 == 1 || !std::ranges::all_of(digits, is_digit))
        return std::nullopt;

    const std::size_t size = digits.size() * 3 / 4;
    digits.resize((digits.size() + 3) / 4 * 4, '=');
    std::string bytes(digits.size(), '\0');
    EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()), as_bytes(digits),
                    static_cast<int>(digits.size()));
    bytes.resize(size);
    return bytes;
}

} // namespace outbox
