#pragma once

#include <cstdint>
#include <string_view>

#include "common/buffer.hpp"

// Numbers as to_jsonb() writes them: every digit, no exponent, and NaN and the infinities as strings.
namespace outbox::pg {

// `stored` is a numeric without its length word, at any alignment.
void write_numeric(Buffer& out, std::string_view stored);
void write_float(Buffer& out, float value);
void write_float(Buffer& out, double value);
// A string, as with lc_monetary = 'C'.
void write_money(Buffer& out, std::int64_t cents);

} // namespace outbox::pg
