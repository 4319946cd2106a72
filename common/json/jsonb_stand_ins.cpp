#include "common/json/jsonb_stand_ins.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "common/ascii.hpp"
#include "common/error.hpp"
#include "common/json/json_text.hpp"

namespace outbox::json {
namespace {

constexpr std::string_view unit_opening = "<U+";
constexpr std::string_view number_opening = "<number ";
constexpr std::size_t escape_size = 6; // of \u0000
constexpr std::size_t unit_digits = 4;

// The limits of the type numeric.
constexpr std::int64_t most_whole_digits = 131072;
constexpr std::int64_t most_fraction_digits = 16383;

// Cuts valid JSON into strings, numbers and single bytes.
std::string_view take_token(std::string_view& text) {
    const bool is_value = text.front() == '"' || text.front() == '-' || ascii::is_digit(text.front());
    const std::string_view token = is_value ? first_value(text) : text.substr(0, 1);
    text.remove_prefix(token.size());
    return token;
}

bool fits_numeric(std::string_view number) {
    const std::string_view mantissa = number.substr(0, number.find_first_of("eE"));
    std::int32_t exponent = 0;
    if (mantissa.size() < number.size()) {
        const char* digits = number.data() + number.find_first_not_of('+', mantissa.size() + 1);
        if (std::from_chars(digits, number.data() + number.size(), exponent).ec != std::errc())
            return false;
    }
    const std::size_t point = std::min(mantissa.find('.'), mantissa.size());
    const auto whole = static_cast<std::int64_t>(point) - (number.starts_with('-') ? 1 : 0);
    const auto fraction = static_cast<std::int64_t>(std::max(mantissa.size(), point + 1) - point - 1);
    return whole + exponent <= most_whole_digits && fraction - exponent <= most_fraction_digits;
}

unsigned unit_of(std::string_view escape) {
    unsigned unit = 0;
    if (escape.starts_with("\\u"))
        std::from_chars(escape.data() + 2, escape.data() + escape_size, unit, 16);
    return unit;
}

// The \u escape that `text` starts with, or both of a surrogate pair.
std::string_view first_character(std::string_view text) {
    const bool is_pair =
        (unit_of(text) & 0xfc00) == 0xd800 && (unit_of(text.substr(escape_size)) & 0xfc00) == 0xdc00;
    return text.substr(0, is_pair ? 2 * escape_size : escape_size);
}

bool fits_text(std::string_view character, HasCharacter has_character) {
    const unsigned unit = unit_of(character);
    if (unit == 0 || ((unit & 0xf800) == 0xd800 && character.size() == escape_size))
        return false;
    return unit < 0x80 || has_character == nullptr ||
           has_character(unescaped('"' + std::string(character) + '"'));
}

void write_stand_ins(Buffer& out, std::string_view escapes) {
    for (; !escapes.empty(); escapes.remove_prefix(escape_size)) {
        out.append(unit_opening);
        out.append(escapes.substr(2, unit_digits));
        out.append('>');
    }
}

// Whether it needed a stand-in.
bool write_string_with_stand_ins(Buffer& out, std::string_view string, HasCharacter has_character) {
    bool needed = false;
    while (!string.empty()) {
        std::string_view piece =
            string.substr(0, string.starts_with('\\') ? 2 : string.find_first_of("\\<", 1));
        if (piece == "\\u")
            piece = first_character(string);
        if (piece.starts_with("\\u") && !fits_text(piece, has_character)) {
            write_stand_ins(out, piece);
            needed = true;
        } else if (piece.starts_with(unit_opening) || piece.starts_with(number_opening)) {
            piece = "<"; // so that text which looks like a stand-in is not taken for one
            write_stand_ins(out, "\\u003c");
        } else {
            out.append(piece);
        }
        string.remove_prefix(piece.size());
    }
    return needed;
}

bool starts_with_unit(std::string_view text) {
    const std::size_t closing = unit_opening.size() + unit_digits;
    return text.starts_with(unit_opening) && text.size() > closing && text[closing] == '>' &&
           std::ranges::all_of(text.substr(unit_opening.size(), unit_digits), ascii::is_hex_digit);
}

void write_string_without_stand_ins(Buffer& out, std::string_view string) {
    while (!string.empty()) {
        std::string_view piece = string.substr(0, string.find('<', 1));
        if (starts_with_unit(piece)) {
            piece = piece.substr(0, unit_opening.size() + unit_digits + 1);
            out.append("\\u");
            out.append(piece.substr(unit_opening.size(), unit_digits));
        } else {
            out.append(piece);
        }
        string.remove_prefix(piece.size());
    }
}

// The number that a string with its quotes stands for, or nothing.
std::string_view number_in(std::string_view string) {
    if (!string.substr(1).starts_with(number_opening) || !string.ends_with(">\""))
        return {};
    string.remove_prefix(1 + number_opening.size());
    string.remove_suffix(2);
    if (string.empty() || string.find_first_not_of("0123456789+-.eE") != std::string_view::npos)
        return {};
    try {
        validate(string);
    } catch (const BadEvent&) {
        return {};
    }
    return string;
}

} // namespace

bool write_with_stand_ins(Buffer& out, std::string_view text, HasCharacter has_character) {
    const std::size_t start = out.size();
    bool needed = false;
    while (!text.empty()) {
        const std::string_view token = take_token(text);
        if (token.starts_with('"')) {
            needed = write_string_with_stand_ins(out, token, has_character) || needed;
        } else if (token.size() == 1 || fits_numeric(token)) {
            out.append(token);
        } else {
            for (const std::string_view part :
                 {std::string_view("\""), number_opening, token, std::string_view(">\"")})
                out.append(part);
            needed = true;
        }
    }
    if (!needed)
        out.truncate(start);
    return needed;
}

void write_without_stand_ins(Buffer& out, std::string_view text) {
    while (!text.empty()) {
        const std::string_view token = take_token(text);
        const std::size_t next = text.find_first_not_of(" \t\r\n");
        const bool is_name = next != std::string_view::npos && text[next] == ':';
        if (!token.starts_with('"'))
            out.append(token);
        else if (const std::string_view number = number_in(token); !number.empty() && !is_name)
            out.append(number);
        else
            write_string_without_stand_ins(out, token);
    }
}

} // namespace outbox::json
