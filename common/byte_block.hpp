#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__) && !defined(__AARCH64EB__)
#include <arm_neon.h>
#endif

// Sixteen bytes compared at once: SSE2 on x86-64, NEON on ARM64, and what the compiler makes of it elsewhere.
namespace outbox {

using ByteBlock [[gnu::vector_size(16)]] = unsigned char;
// What comparing a block gives: all ones where it holds, zero elsewhere.
using ByteMatches [[gnu::vector_size(16)]] = signed char;

inline constexpr std::size_t block_size = sizeof(ByteBlock);

inline ByteBlock load_block(const char* bytes) {
    ByteBlock block;
    std::memcpy(&block, bytes, block_size);
    return block;
}

// The position of the first match, or block_size.
inline std::size_t first_match(ByteMatches matches) {
#if defined(__SSE2__)
    const auto bits = static_cast<unsigned>(_mm_movemask_epi8(std::bit_cast<__m128i>(matches)));
    return static_cast<std::size_t>(std::countr_zero(bits | (1U << block_size)));
#elif defined(__aarch64__) && !defined(__AARCH64EB__)
    // NEON has no movemask; narrowing leaves four bits for each byte.
    const auto bits = std::bit_cast<std::uint64_t>(vshrn_n_u16(std::bit_cast<uint16x8_t>(matches), 4));
    return static_cast<std::size_t>(std::countr_zero(bits)) / 4;
#else
    std::size_t position = 0;
    while (position < block_size && matches[position] == 0)
        ++position;
    return position;
#endif
}

// The first byte that `test` holds for, or `end`. The test must suit both a block and a single byte.
template <typename Test>
const char* find_byte(const char* at, const char* end, Test test) {
    for (; static_cast<std::size_t>(end - at) >= block_size; at += block_size) {
        const std::size_t position = first_match(test(load_block(at)));
        if (position < block_size)
            return at + position;
    }
    while (at < end && !test(static_cast<unsigned char>(*at)))
        ++at;
    return at;
}

inline const char* find_non_ascii(const char* at, const char* end) {
    return find_byte(at, end, [](auto bytes) { return bytes > 0x7f; });
}

// The bytes that cannot stand for themselves in a JSON string.
inline constexpr auto needs_escape = [](auto bytes) {
    return (bytes < 0x20) | (bytes == '"') | (bytes == '\\');
};

} // namespace outbox
