#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "common/buffer.hpp"
#include "common/error.hpp"

// Binary fields, for frames and spool files. Neither leaves the machine.
namespace outbox::fields {

template <std::integral Integer>
void put(Buffer& out, Integer value) {
    std::memcpy(out.room(sizeof value), &value, sizeof value);
    out.advance(sizeof value);
}

inline void put(Buffer& out, std::string_view text) {
    put(out, static_cast<std::uint32_t>(text.size()));
    out.append(text);
}

inline void put(Buffer& out, const std::optional<std::string_view>& text) {
    put(out, static_cast<std::uint8_t>(text.has_value()));
    if (text)
        put(out, *text);
}

class Reader {
public:
    explicit Reader(std::string_view bytes) : rest_(bytes) {}

    template <std::integral Integer>
    Integer integer() {
        Integer value;
        std::memcpy(&value, take(sizeof value).data(), sizeof value);
        return value;
    }
    bool is_at_end() const { return rest_.empty(); }
    bool flag() { return integer<std::uint8_t>() != 0; }
    std::string_view text() { return take(integer<std::uint32_t>()); }
    std::optional<std::string_view> optional_text() { return flag() ? std::optional(text()) : std::nullopt; }

private:
    std::string_view take(std::size_t count) {
        if (count > rest_.size())
            throw Error(sqlstate::internal_error, "frame ends in the middle of a field");
        const std::string_view taken = rest_.substr(0, count);
        rest_.remove_prefix(count);
        return taken;
    }

    std::string_view rest_;
};

} // namespace outbox::fields
