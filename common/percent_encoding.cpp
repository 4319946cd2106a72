#include "common/percent_encoding.hpp"

#include "common/ascii.hpp"

namespace outbox {
namespace {

bool stays(char byte, Unescaped unescaped) {
    if (unescaped == Unescaped::header_value)
        return ascii::is_visible(byte) && byte != '"' && byte != '%';
    return ascii::is_alphanumeric(byte) || byte == '-' || byte == '.' || byte == '_' || byte == '~';
}

} // namespace

void write_percent_encoded(Buffer& out, std::string_view text, Unescaped unescaped) {
    constexpr std::string_view digits = "0123456789ABCDEF";
    char* const start = out.room(3 * text.size());
    char* next = start;
    for (const char byte : text) {
        if (stays(byte, unescaped)) {
            *next++ = byte;
            continue;
        }
        *next++ = '%';
        *next++ = digits[static_cast<unsigned char>(byte) >> 4];
        *next++ = digits[static_cast<unsigned char>(byte) & 15];
    }
    out.advance(static_cast<std::size_t>(next - start));
}

std::string percent_encoded(std::string_view text, Unescaped unescaped) {
    Buffer out;
    write_percent_encoded(out, text, unescaped);
    return std::string(out.view());
}

} // namespace outbox
