#include "common/buffer.hpp"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <string>

#include "common/error.hpp"
#include "common/limits.hpp"

namespace outbox {

Buffer::~Buffer() {
    std::free(data_);
}

void Buffer::erase_front(std::size_t count) {
    if (count == size_) {
        clear();
        return;
    }
    std::memmove(data_, data_ + count, size_ - count);
    size_ -= count;
}

void Buffer::grow(std::size_t count) {
    if (count > limits::frame_bytes - size_)
        throw BadEvent("event takes more than " + std::to_string(limits::frame_bytes) + " bytes when written",
                       sqlstate::program_limit_exceeded, "Send a reference to the data instead of the data.");

    constexpr std::size_t smallest = 256;
    const std::size_t capacity =
        std::min(std::max({size_ + count, capacity_ * 2, smallest}), limits::frame_bytes);
    void* grown = std::realloc(data_, capacity);
    if (grown == nullptr)
        throw std::bad_alloc();
    data_ = static_cast<char*>(grown);
    capacity_ = capacity;
}

} // namespace outbox
