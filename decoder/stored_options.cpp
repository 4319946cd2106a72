#include "decoder/stored_options.hpp"

#include "common/json/json_text.hpp"
#include "pg/values/encoding.hpp"

namespace outbox {
namespace {

std::string text_of(std::string_view value) {
    return value.front() == '"' ? json::unescaped(value) : std::string(value);
}

} // namespace

FormatOptions read_format_options(std::string_view object) {
    Buffer scratch;
    json::Members members(pg::to_utf8(object, scratch));
    FormatOptions options;
    while (const std::optional<json::Member> member = members.next())
        options[text_of(member->name)] = text_of(member->value);
    return options;
}

} // namespace outbox
