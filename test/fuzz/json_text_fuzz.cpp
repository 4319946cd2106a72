// The hand-written scanners must agree with nlohmann/json on any bytes.
#include <cstdlib>

#include <nlohmann/json.hpp>

#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "common/text.hpp"

namespace {

using namespace outbox;
using Json = nlohmann::json;

void require(bool holds) {
    if (!holds)
        std::abort();
}

bool is_valid(std::string_view text) {
    try {
        json::validate(text);
        return true;
    } catch (const BadEvent&) {
        return false;
    }
}

void check_string(std::string_view bytes) {
    Buffer quoted;
    Buffer unquoted;
    json::write_string(quoted, bytes);
    json::write_unescaped(unquoted, quoted.view());
    require(is_valid(quoted.view()) && unquoted.view() == bytes);
    require(is_utf8(bytes) == Json::accept(quoted.view()));
}

void check_document(std::string_view text, const Json& expected) {
    json::check_depth(text);
    Buffer ascii;
    json::write_ascii(ascii, text);
    json::fold_lines(ascii.data(), ascii.size());
    require(Json::parse(ascii.view()) == expected);

    require(json::is_object(text) == expected.is_object());
    if (!expected.is_object())
        return;
    Json rebuilt = Json::object();
    for (json::Members members(text); const auto member = members.next();) {
        Buffer name;
        json::write_unescaped(name, member->name);
        rebuilt[std::string(name.view())] = Json::parse(member->value);
    }
    require(rebuilt == expected);
}

// Where the two differ on purpose: nlohmann/json stops at a NUL, skips a byte order mark and has no depth
// limit, and it refuses lone surrogates and numbers beyond a double.
void check_validation(std::string_view text) {
    constexpr int number_overflow = 406;
    const bool valid = is_valid(text);
    if (text.size() > 2000 || text.find('\0') != std::string_view::npos || text.starts_with("\xef") ||
        !is_utf8(text))
        return;
    Json parsed;
    try {
        parsed = Json::parse(text);
    } catch (const Json::exception& error) {
        require(!valid || error.id == number_overflow || std::strstr(error.what(), "surrogate") != nullptr);
        return;
    }
    require(valid);
    check_document(text, parsed);
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    const std::string_view text(reinterpret_cast<const char*>(data), size);
    check_string(text);
    check_validation(text);
    if (is_uuid(text))
        require(text.find_first_not_of("0123456789abcdefABCDEF-") == std::string_view::npos);
    return 0;
}
