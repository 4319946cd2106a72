// JSON text as PostgreSQL and Jackson spell it.
#include <algorithm>

#include "common/byte_block.hpp"
#include "common/json/json_text.hpp"
#include "engine/formats/debezium/debezium_values.hpp"

namespace outbox::formats::debezium {
namespace {

// Copies up to the next quote or backslash. It may write a block past that.
[[gnu::always_inline]] inline void copy_plain_run(const char*& at, const char* end, char*& to) {
    for (std::size_t plain = block_size;
         plain == block_size && static_cast<std::size_t>(end - at) >= block_size;) {
        const ByteBlock block = load_block(at);
        std::memcpy(to, &block, block_size);
        plain = first_match((block == '"') | (block == '\\'));
        at += plain;
        to += plain;
    }
    while (at < end && *at != '"' && *at != '\\')
        *to++ = *at++;
}

// Whether there may be a \u escape, or a character beyond the basic plane, whose first byte is 11110xxx.
bool may_need_escapes(std::string_view text) {
    const auto test = [](auto bytes, auto next) {
        return (bytes >= 0xf0) | ((bytes == '\\') & (next == 'u'));
    };
    const char* at = text.data();
    const char* end = at + text.size();
    for (; static_cast<std::size_t>(end - at) > block_size; at += block_size)
        if (first_match(test(load_block(at), load_block(at + 1))) < block_size)
            return true;
    for (; end - at > 1; ++at)
        if (test(static_cast<unsigned char>(at[0]), at[1]))
            return true;
    return false;
}

} // namespace

void write_jsonb_text(Buffer& out, std::string_view document) {
    char* const start = out.room(2 * document.size() + 2 + block_size);
    char* to = start;
    const auto put_escaped = [&](char byte) {
        *to++ = '\\';
        *to++ = byte;
    };
    *to++ = '"';
    for (const char *at = document.data(), *end = at + document.size(); at < end;) {
        const char byte = *at++;
        if (byte != '"') {
            *to = byte;
            to += static_cast<unsigned char>(byte) > ' ' ? 1 : 0;
            *to = ' ';
            to += byte == ',' || byte == ':' ? 1 : 0;
            continue;
        }
        put_escaped('"');
        for (copy_plain_run(at, end, to); end - at >= 2 && *at == '\\'; copy_plain_run(at, end, to)) {
            put_escaped(*at++);
            if (*at == '"' || *at == '\\')
                put_escaped(*at++);
        }
        put_escaped('"');
        at += at < end ? 1 : 0;
    }
    *to++ = '"';
    out.advance(static_cast<std::size_t>(to - start));
}

void escape_as_jackson(Buffer& out, std::size_t start) {
    const std::string_view text = out.view().substr(start);
    if (!may_need_escapes(text))
        return;

    const std::string original(text);
    const auto append_escape = [&](std::string_view escape) {
        for (const char byte : escape)
            out.append(byte >= 'a' && byte <= 'f' ? static_cast<char>(byte - 'a' + 'A') : byte);
    };
    out.truncate(start);
    Buffer pair;
    for (std::string_view rest = original; !rest.empty();) {
        const bool is_wide = static_cast<unsigned char>(rest.front()) >= 0xf0;
        const bool is_code = rest.starts_with("\\u");
        const std::string_view part = rest.substr(0, is_wide                ? 4
                                                     : is_code              ? 6
                                                     : rest.front() == '\\' ? 2
                                                                            : 1);
        rest.remove_prefix(part.size());
        if (is_wide) {
            pair.clear();
            json::write_ascii(pair, part);
            append_escape(pair.view());
        } else if (is_code) {
            append_escape(part);
        } else {
            out.append(part);
        }
    }
}

} // namespace outbox::formats::debezium
