#include "pg/server.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "pg/values/number_writer.hpp"

extern "C" {
#include "common/shortest_dec.h"
}

namespace outbox::pg {
namespace {

// The stored form of numeric is private to the server's numeric.c, but pg_upgrade keeps it from changing.
constexpr std::uint16_t form_mask = 0xc000;
constexpr std::uint16_t form_long_negative = 0x4000;
constexpr std::uint16_t form_short = 0x8000;
constexpr std::uint16_t form_special = 0xc000;
constexpr std::uint16_t special_infinite = 0x1000;
constexpr std::uint16_t negative_bit = 0x2000; // of the short and special forms
constexpr int group_digits = 4;

// A number in base 10000, whose first group counts 10000^weight.
struct Decimal {
    bool negative;
    int weight;
    int scale;
    std::string_view groups;

    unsigned group(int index) const {
        const auto at = static_cast<std::size_t>(index) * sizeof(std::uint16_t);
        return index >= 0 && at < groups.size() ? word(groups.data() + at) : 0;
    }

    static std::uint16_t word(const char* at) {
        std::uint16_t value = 0;
        std::memcpy(&value, at, sizeof(value));
        return value;
    }
};

Decimal read_decimal(std::uint16_t header, std::string_view rest) {
    if ((header & form_mask) == form_short)
        return {(header & negative_bit) != 0, (header & 0x3f) - (header & 0x40), (header >> 7) & 0x3f, rest};
    return {(header & form_mask) == form_long_negative, static_cast<std::int16_t>(Decimal::word(rest.data())),
            header & ~form_mask, rest.substr(sizeof(std::int16_t))};
}

constexpr auto digit_pairs = [] {
    std::array<std::array<char, 2>, 100> pairs{};
    for (std::size_t value = 0; value < pairs.size(); ++value)
        pairs.at(value) = {static_cast<char>('0' + value / 10), static_cast<char>('0' + value % 10)};
    return pairs;
}();

char* put_group(char* at, unsigned group) {
    std::memcpy(at, digit_pairs[group / 100 % 100].data(), 2);
    std::memcpy(at + 2, digit_pairs[group % 100].data(), 2);
    return at + group_digits;
}

// Without its leading zeros, and without a branch to mispredict. It may fill the room of a whole group.
char* put_first_group(char* at, unsigned group) {
    constexpr std::array<unsigned, group_digits> to_the_left = {1000, 100, 10, 1};
    const int more_digits = int{group >= 10} + int{group >= 100} + int{group >= 1000};
    put_group(at, group * to_the_left[more_digits]);
    return at + 1 + more_digits;
}

void write_non_finite(Buffer& out, bool infinite, bool negative) {
    if (infinite)
        out.append(negative ? R"("-Infinity")" : R"("Infinity")");
    else
        out.append(R"("NaN")");
}

void write_zeros(Buffer& out, std::size_t count) {
    std::fill_n(out.room(count), count, '0');
    out.advance(count);
}

// The server only uses an exponent where the point falls outside the digits, or for a large float4.
void write_without_exponent(Buffer& out, std::string_view text) {
    const std::size_t mark = text.find('e');
    if (mark == std::string_view::npos) {
        out.append(text);
        return;
    }
    std::size_t exponent = 0;
    std::from_chars(text.data() + mark + 2, text.data() + text.size(), exponent);
    const std::string_view fraction = mark > 1 ? text.substr(2, mark - 2) : "";
    if (text[mark + 1] == '-') {
        out.append("0.");
        write_zeros(out, exponent - 1);
        out.append(text[0]);
        out.append(fraction);
        return;
    }
    out.append(text[0]);
    out.append(fraction.substr(0, exponent));
    if (exponent >= fraction.size()) {
        write_zeros(out, exponent - fraction.size());
    } else {
        out.append('.');
        out.append(fraction.substr(exponent));
    }
}

template <typename Float>
void write_shortest(Buffer& out, Float value, int (*to_digits)(Float, char*)) {
    if (!std::isfinite(value)) {
        write_non_finite(out, std::isinf(value), value < 0);
        return;
    }
    if (value < 0)
        out.append('-');
    std::array<char, DOUBLE_SHORTEST_DECIMAL_LEN> text{};
    const int length = to_digits(std::abs(value), text.data());
    write_without_exponent(out, {text.data(), static_cast<std::size_t>(length)});
}

} // namespace

void write_numeric(Buffer& out, std::string_view stored) {
    const std::uint16_t header = Decimal::word(stored.data());
    if ((header & form_mask) == form_special) [[unlikely]] {
        write_non_finite(out, (header & special_infinite) != 0, (header & negative_bit) != 0);
        return;
    }
    const Decimal number = read_decimal(header, stored.substr(sizeof(header)));

    // The sign, the point, and a last group that may be cut short.
    constexpr int slack = 2 + group_digits;
    const int longest = (std::max(number.weight, 0) + 1) * group_digits + number.scale + slack;
    char* const start = out.room(static_cast<std::size_t>(longest));
    char* at = start;
    if (number.negative)
        *at++ = '-';
    at = put_first_group(at, number.weight < 0 ? 0 : number.group(0));
    for (int index = 1; index <= number.weight; ++index)
        at = put_group(at, number.group(index));
    if (number.scale > 0) {
        *at++ = '.';
        char* const end = at + number.scale;
        for (int index = number.weight + 1; at < end; ++index)
            at = put_group(at, number.group(index));
        at = end;
    }
    out.advance(static_cast<std::size_t>(at - start));
}

void write_float(Buffer& out, float value) {
    write_shortest(out, value, float_to_shortest_decimal_bufn);
}

void write_float(Buffer& out, double value) {
    write_shortest(out, value, double_to_shortest_decimal_bufn);
}

void write_money(Buffer& out, std::int64_t cents) {
    std::array<char, 32> text{};
    std::size_t start = text.size();
    auto rest = static_cast<std::uint64_t>(cents);
    if (cents < 0)
        rest = 0 - rest;
    for (int place = -2; rest > 0 || place <= 0; ++place, rest /= 10) {
        if (place >= 0 && place % 3 == 0)
            text[--start] = place == 0 ? '.' : ',';
        text[--start] = static_cast<char>('0' + rest % 10);
    }
    out.append(cents < 0 ? "\"-$" : "\"$");
    out.append({text.data() + start, text.size() - start});
    out.append('"');
}

} // namespace outbox::pg
