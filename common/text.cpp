#include "common/text.hpp"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <vector>

#include <openssl/sha.h>

#include "common/ascii.hpp"
#include "common/byte_block.hpp"
#include "common/error.hpp"

namespace outbox {
namespace {

constexpr auto hex_pairs = [] {
    std::array<std::array<char, 2>, 256> pairs{};
    for (std::size_t byte = 0; byte < pairs.size(); ++byte)
        pairs.at(byte) = {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 0xf]};
    return pairs;
}();

constexpr std::size_t uuid_length = 36;
// Where the two digits of each byte stand.
constexpr std::array<std::size_t, 16> uuid_places = {0,  2,  4,  6,  9,  11, 14, 16,
                                                     19, 21, 24, 26, 28, 30, 32, 34};
constexpr std::array<std::size_t, 4> uuid_hyphens = {8, 13, 18, 23};

template <int Width>
char* put_digits(char* at, std::uint32_t value) {
#pragma GCC unroll 6
    for (int i = Width - 1; i >= 0; --i, value /= 10)
        at[i] = static_cast<char>('0' + value % 10);
    return at + Width;
}

template <int Width, typename Number>
char* put_field(char* at, char separator, Number value) {
    *at = separator;
    return put_digits<Width>(at + 1, static_cast<std::uint32_t>(value));
}

// The length of the well-formed character that starts with a byte above 127, or zero.
std::size_t multibyte_length(std::string_view bytes) {
    const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(bytes[i]); };
    const unsigned char lead = byte(0);
    const auto length = static_cast<std::size_t>(std::countl_one(lead));
    if (lead < 0xc2 || lead > 0xf4 || bytes.size() < length)
        return 0;
    for (std::size_t i = 1; i < length; ++i)
        if ((byte(i) & 0xc0) != 0x80)
            return 0;
    const bool overlong = (lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xf0 && byte(1) < 0x90);
    const bool surrogate = lead == 0xed && byte(1) > 0x9f;
    const bool past_unicode = lead == 0xf4 && byte(1) > 0x8f;
    return overlong || surrogate || past_unicode ? 0 : length;
}

Uuid with_version(Uuid uuid, unsigned version) {
    uuid[6] = static_cast<unsigned char>((uuid[6] & 0x0fU) | (version << 4));
    uuid[8] = static_cast<unsigned char>((uuid[8] & 0x3fU) | 0x80U);
    return uuid;
}

} // namespace

void write_integer(Buffer& out, std::int64_t value) {
    constexpr std::size_t longest = 20;
    char* start = out.room(longest);
    out.advance(static_cast<std::size_t>(std::to_chars(start, start + longest, value).ptr - start));
}

void write_base64(Buffer& out, std::string_view bytes) {
    constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const auto byte = [&](std::size_t i) {
        return i < bytes.size() ? static_cast<unsigned char>(bytes[i]) : 0U;
    };
    const std::size_t length = (bytes.size() + 2) / 3 * 4;
    char* at = out.room(length);
    for (std::size_t i = 0; i < bytes.size(); i += 3) {
        const std::uint32_t group = byte(i) << 16 | byte(i + 1) << 8 | byte(i + 2);
        *at++ = alphabet[group >> 18];
        *at++ = alphabet[(group >> 12) & 0x3f];
        *at++ = i + 1 < bytes.size() ? alphabet[(group >> 6) & 0x3f] : '=';
        *at++ = i + 2 < bytes.size() ? alphabet[group & 0x3f] : '=';
    }
    out.advance(length);
}

bool write_date_time(Buffer& out, std::int64_t unix_microseconds) {
    using namespace std::chrono;
    const sys_time<microseconds> moment{microseconds{unix_microseconds}};
    if (moment < sys_days{year{1} / January / 1} || moment >= sys_days{year{10000} / January / 1})
        return false;
    const sys_days midnight = floor<days>(moment);
    const year_month_day date{midnight};
    const hh_mm_ss time{moment - midnight};

    constexpr std::size_t length = 26;
    char* at = put_digits<4>(out.room(length), static_cast<std::uint32_t>(static_cast<int>(date.year())));
    at = put_field<2>(at, '-', static_cast<unsigned>(date.month()));
    at = put_field<2>(at, '-', static_cast<unsigned>(date.day()));
    at = put_field<2>(at, 'T', time.hours().count());
    at = put_field<2>(at, ':', time.minutes().count());
    at = put_field<2>(at, ':', time.seconds().count());
    put_field<6>(at, '.', time.subseconds().count());
    out.advance(length);
    return true;
}

void write_timestamp(Buffer& out, std::int64_t unix_microseconds) {
    if (!write_date_time(out, unix_microseconds))
        throw BadEvent("the event's time is outside the years 1 to 9999");
    out.append('Z');
}

std::optional<std::string> parse_hex(std::string_view text) {
    if (text.size() % 2 != 0 || !std::ranges::all_of(text, ascii::is_hex_digit))
        return std::nullopt;
    const auto nibble = [](char digit) { return (digit & 0xf) + (digit > '9' ? 9 : 0); };
    std::string bytes(text.size() / 2, '\0');
    for (std::size_t i = 0; i < bytes.size(); ++i)
        bytes[i] = static_cast<char>(nibble(text[2 * i]) << 4 | nibble(text[2 * i + 1]));
    return bytes;
}

bool is_utf8(std::string_view bytes) {
    const char* end = bytes.data() + bytes.size();
    for (const char* at = bytes.data(); (at = find_non_ascii(at, end)) < end;) {
        const std::size_t length = multibyte_length({at, static_cast<std::size_t>(end - at)});
        if (length == 0)
            return false;
        at += length;
    }
    return true;
}

void write_uuid(Buffer& out, const Uuid& uuid) {
    char* text = out.room(uuid_length);
#pragma GCC unroll 16
    for (std::size_t i = 0; i < uuid.size(); ++i)
        std::memcpy(text + uuid_places[i], hex_pairs[uuid[i]].data(), 2);
    for (const std::size_t place : uuid_hyphens)
        text[place] = '-';
    out.advance(uuid_length);
}

bool is_uuid(std::string_view text) {
    constexpr std::string_view shape = "00000000-0000-0000-0000-000000000000";
    const auto fits = [&](std::size_t place) {
        const ByteBlock block = load_block(text.data() + place);
        const ByteMatches is_digit = (block - '0' <= 9) | ((block | 0x20) - 'a' <= 5);
        const ByteMatches wants_hyphen = load_block(shape.data() + place) == '-';
        return (wants_hyphen & (block == '-')) | (~wants_hyphen & is_digit);
    };
    return text.size() == uuid_length &&
           first_match(~(fits(0) & fits(block_size) & fits(uuid_length - block_size))) == block_size;
}

Uuid uuid_v5(const Uuid& name_space, std::string_view name) {
    std::vector<unsigned char> input(name_space.begin(), name_space.end());
    input.insert(input.end(), name.begin(), name.end());
    std::array<unsigned char, SHA_DIGEST_LENGTH> digest{};
    if (SHA1(input.data(), input.size(), digest.data()) == nullptr)
        throw Error(sqlstate::system_error, "OpenSSL could not compute the SHA-1 that a UUIDv5 needs");
    Uuid uuid{};
    std::copy_n(digest.begin(), uuid.size(), uuid.begin());
    return with_version(uuid, 5);
}

Uuid uuid_v7(std::int64_t unix_microseconds, Uuid random) {
    const auto time = static_cast<std::uint64_t>(unix_microseconds);
    const std::uint64_t leading = (time / 1000) << 16 | (time % 1000) * 4096 / 1000;
    for (std::size_t i = 0; i < sizeof(leading); ++i)
        random[i] = static_cast<unsigned char>(leading >> (56 - 8 * i));
    return with_version(random, 7);
}

} // namespace outbox
