#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/buffer.hpp"

// Small values as text, independent of locale and settings.
namespace outbox {

void write_integer(Buffer& out, std::int64_t value);
void write_base64(Buffer& out, std::string_view bytes);
// RFC 3339 in UTC with six fractional digits. Throws BadEvent outside the years 1 to 9999.
void write_timestamp(Buffer& out, std::int64_t unix_microseconds);
// The same as "2024-02-29T23:59:59.000000", without a zone. Outside those years it writes nothing and says
// so.
bool write_date_time(Buffer& out, std::int64_t unix_microseconds);

// Nothing unless all of the text is a number that fits.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}
std::optional<std::string> parse_hex(std::string_view text);

bool is_utf8(std::string_view bytes);

using Uuid = std::array<unsigned char, 16>;
void write_uuid(Buffer& out, const Uuid& uuid);
// Only the 8-4-4-4-12 form, in either case.
bool is_uuid(std::string_view text);
Uuid uuid_v5(const Uuid& name_space, std::string_view name);
// RFC 9562 with twelve bits of sub-millisecond time. The time and version replace parts of `random`.
Uuid uuid_v7(std::int64_t unix_microseconds, Uuid random);

} // namespace outbox
