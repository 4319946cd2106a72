#pragma once

#include <cstddef>
#include <cstring>
#include <string_view>
#include <utility>

namespace outbox {

// Growable bytes for the per-event path. Unlike std::string it hands out room without filling it.
// Growing past limits::frame_bytes throws BadEvent.
class Buffer {
public:
    Buffer() = default;
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    Buffer(Buffer&& other) noexcept { swap(other); }
    Buffer& operator=(Buffer&& other) noexcept {
        swap(other);
        return *this;
    }
    ~Buffer();

    // Room for `count` more bytes; advance() then says how many were written.
    char* room(std::size_t count) {
        if (capacity_ - size_ < count) [[unlikely]]
            grow(count);
        return data_ + size_;
    }
    void advance(std::size_t count) { size_ += count; }

    void append(std::string_view bytes) {
        if (bytes.empty())
            return;
        std::memcpy(room(bytes.size()), bytes.data(), bytes.size());
        size_ += bytes.size();
    }
    void append(char byte) {
        *room(1) = byte;
        ++size_;
    }

    void truncate(std::size_t size) { size_ = size; }
    void erase_front(std::size_t count);
    // Also gives back the memory that an unusually large event took.
    void clear() {
        size_ = 0;
        if (capacity_ > kept_capacity) [[unlikely]]
            *this = Buffer();
    }

    char* data() { return data_; }
    const char* data() const { return data_; }
    std::size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    std::string_view view() const { return {data_, size_}; }

private:
    static constexpr std::size_t kept_capacity = std::size_t{4} * 1024 * 1024;

    void grow(std::size_t count);
    void swap(Buffer& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        std::swap(capacity_, other.capacity_);
    }

    char* data_ = nullptr;
    std::size_t size_ = 0;
    std::size_t capacity_ = 0;
};

} // namespace outbox
