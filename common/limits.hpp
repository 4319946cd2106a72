#pragma once

#include <cstddef>

namespace outbox::limits {

inline constexpr std::size_t mebibyte = std::size_t{1024} * 1024;

// A payload, as JSON text or bytes.
inline constexpr std::size_t payload_bytes = 64 * mebibyte;
// Arrays and objects within one another.
inline constexpr int nesting_depth = 1000;
// A key, and all headers together.
inline constexpr std::size_t key_bytes = mebibyte;
inline constexpr std::size_t header_bytes = mebibyte;
// Room for the largest payload after base64 or escaping, with its envelope.
inline constexpr std::size_t frame_bytes = 512 * mebibyte;

} // namespace outbox::limits
