#pragma once

#include "pg/server.hpp"

#include <cstdint>

#include "common/buffer.hpp"
#include "common/limits.hpp"

extern "C" {
#include "storage/fd.h"
}

namespace outbox {

// Bytes that move to a temporary file once they are many. Unlike a BufFile or a tuplestore it belongs to no
// transaction, since decoding ends its own at will, and it can be destroyed during an error.
// A read or an overwrite must lie within what one append() has added.
class Spool {
public:
    explicit Spool(std::size_t most_in_memory = limits::mebibyte) : most_in_memory_(most_in_memory) {}
    Spool(const Spool&) = delete;
    Spool& operator=(const Spool&) = delete;
    ~Spool() { clear(); }

    std::uint64_t size() const { return in_file_ + recent_.size(); }
    void append(std::string_view bytes);
    void read(std::uint64_t offset, void* out, std::size_t length) const;
    void overwrite(std::uint64_t offset, const void* bytes, std::size_t length);
    void clear();

private:
    void write_file(std::uint64_t offset, const char* bytes, std::size_t length) const;

    std::size_t most_in_memory_;
    File file_ = 0;
    std::uint64_t in_file_ = 0;
    Buffer recent_;
};

} // namespace outbox
