#include "common/json/json_text.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "common/byte_block.hpp"
#include "common/error.hpp"
#include "common/limits.hpp"

namespace outbox::json {
namespace {

constexpr std::string_view white_space = " \t\n\r";
constexpr std::string_view escape_letters = "bfnrt";
constexpr std::string_view escaped_bytes = "\b\f\n\r\t";

constexpr char32_t high_surrogates = 0xd800;
constexpr char32_t low_surrogates = 0xdc00;
constexpr char32_t surrogates_end = 0xe000;
constexpr char32_t supplementary_planes = 0x10000;

std::string_view between(const char* start, const char* end) {
    return {start, static_cast<std::size_t>(end - start)};
}

void write_code_unit(Buffer& out, char32_t unit) {
    out.append("\\u");
    for (int shift = 12; shift >= 0; shift -= 4)
        out.append("0123456789abcdef"[(unit >> shift) & 0xf]);
}

void write_escape(Buffer& out, char byte) {
    const std::size_t letter = escaped_bytes.find(byte);
    if (letter == std::string_view::npos && byte != '"' && byte != '\\') {
        write_code_unit(out, static_cast<char32_t>(byte));
        return;
    }
    out.append('\\');
    out.append(letter == std::string_view::npos ? byte : escape_letters[letter]);
}

[[gnu::noinline]] void write_string_with_escapes(Buffer& out, std::string_view text) {
    const char* end = text.data() + text.size();
    out.append('"');
    for (const char* at = text.data(); at < end;) {
        const char* stop = find_byte(at, end, needs_escape);
        out.append(between(at, stop));
        if (stop < end)
            write_escape(out, *stop++);
        at = stop;
    }
    out.append('"');
}

// Copies between one and two words as two that overlap, and returns them as a block.
template <typename Word>
ByteBlock copy_ends(char* target, std::string_view text) {
    using Words [[gnu::vector_size(block_size)]] = Word;
    const std::size_t tail = text.size() - sizeof(Word);
    Word first;
    Word last;
    std::memcpy(&first, text.data(), sizeof(Word));
    std::memcpy(&last, text.data() + tail, sizeof(Word));
    std::memcpy(target, &first, sizeof(Word));
    std::memcpy(target + tail, &last, sizeof(Word));
    Words words = Words{} + first;
    words[1] = last;
    return std::bit_cast<ByteBlock>(words);
}

// Most strings are short and need no escape, so this copies as it checks, never reading past the end.
bool copy_if_plain(char* target, std::string_view text) {
    const auto plain = [](ByteBlock block) { return first_match(needs_escape(block)) == block_size; };
    const std::size_t size = text.size();
    if (size >= block_size) {
        const std::size_t last = size - block_size;
        for (std::size_t at = 0;; at = std::min(at + block_size, last)) {
            const ByteBlock block = load_block(text.data() + at);
            std::memcpy(target + at, &block, block_size);
            if (!plain(block))
                return false;
            if (at == last)
                return true;
        }
    }
    if (size >= sizeof(std::uint64_t))
        return plain(copy_ends<std::uint64_t>(target, text));
    if (size >= sizeof(std::uint32_t))
        return plain(copy_ends<std::uint32_t>(target, text));
    if (size >= sizeof(std::uint16_t))
        return plain(copy_ends<std::uint16_t>(target, text));
    if (size == 0)
        return true;
    *target = text[0];
    return !needs_escape(static_cast<unsigned char>(text[0]));
}

// From just inside a valid string to just past it.
const char* skip_string(const char* at, const char* end) {
    for (;;) {
        at = find_byte(at, end, [](auto bytes) { return (bytes == '"') | (bytes == '\\'); });
        if (end - at < 2)
            return end;
        if (*at == '"')
            return at + 1;
        at += 2;
    }
}

// The next bracket outside strings, or `end`.
const char* find_bracket(const char* at, const char* end) {
    for (;;) {
        // Square and curly brackets differ in one bit.
        at = find_byte(at, end, [](auto bytes) {
            return (bytes == '"') | ((bytes | 0x20) == '{') | ((bytes | 0x20) == '}');
        });
        if (at == end || *at != '"')
            return at;
        at = skip_string(at + 1, end);
    }
}

bool opens(char byte) {
    return byte == '[' || byte == '{';
}

void skip_any_of(std::string_view& text, std::string_view bytes) {
    text.remove_prefix(std::min(text.find_first_not_of(bytes), text.size()));
}

// Takes the four digits of a \u escape.
char32_t take_code_unit(std::string_view& text) {
    const std::string_view digits = text.substr(0, 4);
    std::uint16_t unit = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16);
    text.remove_prefix(digits.size());
    return unit;
}

char32_t take_escaped_character(std::string_view& text) {
    const char32_t first = take_code_unit(text);
    if (first < high_surrogates || first >= surrogates_end)
        return first;
    if (first < low_surrogates && text.starts_with("\\u")) {
        text.remove_prefix(2);
        const char32_t second = take_code_unit(text);
        if (second >= low_surrogates && second < surrogates_end)
            return supplementary_planes + ((first - high_surrogates) << 10) + (second - low_surrogates);
    }
    throw BadEvent("a JSON string holds half of a Unicode surrogate pair");
}

void write_utf8(Buffer& out, char32_t character) {
    constexpr std::array<char32_t, 4> lead_bits = {0x00, 0xc0, 0xe0, 0xf0};
    const int following = (character >= 0x80) + (character >= 0x800) + (character >= supplementary_planes);
    out.append(static_cast<char>(lead_bits[following] | (character >> (6 * following))));
    for (int shift = 6 * (following - 1); shift >= 0; shift -= 6)
        out.append(static_cast<char>(0x80 | ((character >> shift) & 0x3f)));
}

char32_t take_utf8(const char*& at, const char* end) {
    const auto lead = static_cast<unsigned char>(*at++);
    const int length = std::min(std::countl_one(lead), 4);
    char32_t character = lead & (0x7fU >> length);
    for (int i = 1; i < length && at < end; ++i)
        character = (character << 6) | (static_cast<unsigned char>(*at++) & 0x3fU);
    return character;
}

} // namespace

void write_string(Buffer& out, std::string_view text) {
    char* target = out.room(text.size() + 2);
    if (!copy_if_plain(target + 1, text)) [[unlikely]] {
        write_string_with_escapes(out, text);
        return;
    }
    target[0] = '"';
    target[text.size() + 1] = '"';
    out.advance(text.size() + 2);
}

void refuse_depth() {
    throw BadEvent("JSON is nested more than " + std::to_string(limits::nesting_depth) + " levels deep",
                   sqlstate::program_limit_exceeded,
                   "Flatten the value, or send its inner part as a string.");
}

void check_depth(std::string_view text) {
    // Each level takes two brackets.
    if (text.size() / 2 <= limits::nesting_depth)
        return;
    const char* end = text.data() + text.size();
    int depth = 0;
    for (const char* at = text.data(); (at = find_bracket(at, end)) < end; ++at) {
        depth += opens(*at) ? 1 : -1;
        if (depth > limits::nesting_depth)
            refuse_depth();
    }
}

void fold_lines(char* text, std::size_t size) {
    const char* end = text + size;
    // There is rarely one, and memchr has the widest vectors that the machine offers.
    for (const char line_break : {'\n', '\r'})
        for (char* at = text;
             at < end && (at = static_cast<char*>(std::memchr(at, line_break, end - at))) != nullptr;)
            *at++ = ' ';
}

void write_ascii(Buffer& out, std::string_view text) {
    const char* end = text.data() + text.size();
    for (const char* at = text.data(); at < end;) {
        const char* stop = find_non_ascii(at, end);
        out.append(between(at, stop));
        at = stop;
        if (at == end)
            break;
        const char32_t character = take_utf8(at, end);
        if (character < supplementary_planes) {
            write_code_unit(out, character);
        } else {
            write_code_unit(out, high_surrogates + ((character - supplementary_planes) >> 10));
            write_code_unit(out, low_surrogates + (character & 0x3ff));
        }
    }
}

void write_unescaped(Buffer& out, std::string_view string) {
    std::string_view rest = string.substr(1, string.size() - 2);
    for (std::size_t slash = 0; (slash = rest.find('\\')) < rest.size() && slash + 1 < rest.size();) {
        out.append(rest.substr(0, slash));
        const char letter = rest[slash + 1];
        rest.remove_prefix(slash + 2);
        if (letter == 'u')
            write_utf8(out, take_escaped_character(rest));
        else if (const std::size_t known = escape_letters.find(letter); known != std::string_view::npos)
            out.append(escaped_bytes[known]);
        else
            out.append(letter);
    }
    out.append(rest);
}

bool is_object(std::string_view text) {
    skip_any_of(text, white_space);
    return text.starts_with('{');
}

std::string_view first_value(std::string_view text) {
    const char* at = text.data();
    const char* end = at + text.size();
    if (text.starts_with('"'))
        return between(at, skip_string(at + 1, end));
    if (text.empty() || !opens(*at))
        return text.substr(0, text.find_first_of(",]} \t\n\r"));
    std::size_t depth = 0;
    while ((at = find_bracket(at, end)) < end) {
        depth = opens(*at++) ? depth + 1 : depth - 1;
        if (depth == 0)
            break;
    }
    return between(text.data(), at);
}

Members::Members(std::string_view object) : rest_(object) {
    skip_any_of(rest_, "{ \t\n\r");
}

std::optional<Member> Members::next() {
    if (!rest_.starts_with('"'))
        return std::nullopt;
    Member member;
    member.name = first_value(rest_);
    rest_.remove_prefix(member.name.size());
    skip_any_of(rest_, ": \t\n\r");
    member.value = first_value(rest_);
    rest_.remove_prefix(member.value.size());
    skip_any_of(rest_, ", \t\n\r");
    return member;
}

std::optional<std::string_view> Elements::next() {
    skip_any_of(rest_, ", \t\n\r");
    const std::string_view element = first_value(rest_);
    rest_.remove_prefix(element.size());
    return element.empty() ? std::nullopt : std::optional(element);
}

std::string quoted(std::string_view text) {
    Buffer out;
    write_string(out, text);
    return std::string(out.view());
}

std::string unescaped(std::string_view string) {
    if (string.find('\\') == std::string_view::npos)
        return std::string(string.substr(1, string.size() - 2));
    Buffer text;
    write_unescaped(text, string);
    return std::string(text.view());
}

} // namespace outbox::json
