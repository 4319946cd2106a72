#pragma once

#include "pg/server.hpp"

#include <cstdint>
#include <span>

extern "C" {
#include "utils/relcache.h"
}

namespace outbox {

// For how long two rows can have the same key. The strictest comes first.
enum class KeyUniqueness : std::uint8_t {
    immediate,  // never
    deferrable, // until the statement ends, or after SET CONSTRAINTS until the commit
    deferred,   // until the commit
    unenforced,
};

// `table` is `root` or one of its partitions, and `key` has indexes in its descriptor. Inside pg::call().
KeyUniqueness key_uniqueness(Relation table, Oid root, std::span<const int> key);

} // namespace outbox
