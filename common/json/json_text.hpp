#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/buffer.hpp"

// JSON as text, for the per-event path. Bytes above 127 pass through, so any server encoding works.
namespace outbox::json {

// With its quotes, escaped as the server escapes.
void write_string(Buffer& out, std::string_view text);
std::string quoted(std::string_view text);

// Throws BadEvent unless `text` is one JSON value within limits::nesting_depth.
void validate(std::string_view text);
// Throws BadEvent if valid JSON is nested deeper than limits::nesting_depth.
void check_depth(std::string_view text);
// Throws that BadEvent.
[[noreturn]] void refuse_depth();

// Turns the line breaks of valid JSON, which can only be white space, into spaces.
void fold_lines(char* text, std::size_t size);
// Copies valid UTF-8 JSON with every character above 127 as a \u escape.
void write_ascii(Buffer& out, std::string_view text);

// The text of a valid JSON string, given with its quotes, in UTF-8. Throws BadEvent on a lone surrogate.
void write_unescaped(Buffer& out, std::string_view string);
std::string unescaped(std::string_view string);

struct Member {
    std::string_view name;  // as written, with its quotes
    std::string_view value; // as written
};

bool is_object(std::string_view text);
// The valid value that `text` starts with.
std::string_view first_value(std::string_view text);

// Walks the members of a valid JSON object.
class Members {
public:
    explicit Members(std::string_view object);
    std::optional<Member> next();

private:
    std::string_view rest_;
};

// Walks the elements of a valid JSON array.
class Elements {
public:
    explicit Elements(std::string_view array) : rest_(array.substr(1)) {}
    std::optional<std::string_view> next();

private:
    std::string_view rest_;
};

} // namespace outbox::json
