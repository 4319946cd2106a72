#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace outbox {

// A 64-bit hash of a series of values, which is never 0. It is good for one process only.
class Fingerprint {
public:
    Fingerprint& add(std::uint64_t number) {
        const std::uint64_t mixed = state_ ^ number;
        state_ = hash_of({reinterpret_cast<const char*>(&mixed), sizeof mixed});
        return *this;
    }
    Fingerprint& add(std::string_view bytes) { return add(hash_of(bytes)); }

    std::uint64_t value() const { return state_ != 0 ? state_ : 1; }

private:
    static std::uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

    std::uint64_t state_ = 0;
};

} // namespace outbox
