#pragma once

#include <string_view>

#include "common/buffer.hpp"

// The type json takes what jsonb does not: \u0000, half of a surrogate pair, the escape of a character that
// the database's encoding lacks, and a number beyond numeric. Such an escape has a stand-in like <U+0000>
// within its string, and such a number one like "<number 1e999999>".
namespace outbox::json {

using HasCharacter = bool (*)(std::string_view utf8);

// Copies valid JSON with stand-ins. If it needs none, writes nothing and returns false. Without
// `has_character`, all of Unicode is taken.
bool write_with_stand_ins(Buffer& out, std::string_view text, HasCharacter has_character);

// Copies valid JSON, with each stand-in replaced by what it stands for.
void write_without_stand_ins(Buffer& out, std::string_view text);

} // namespace outbox::json
