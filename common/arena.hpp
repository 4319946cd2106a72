#pragma once

#include <cstddef>
#include <memory_resource>

namespace outbox {

// Memory for messages, which mostly go in the order they came. They lie one after another, and giving one
// back touches only its block's counter, where malloc would visit neighbours that have long left the cache.
class Arena final : public std::pmr::memory_resource {
public:
    static constexpr std::size_t block_bytes = std::size_t{64} * 1024;

    Arena() = default;
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;
    ~Arena() override;

    // One small message keeps its whole block in use. Large ones have no block, and do not count.
    std::size_t bytes_in_use() const { return blocks_in_use_ * block_bytes; }

private:
    struct Block {
        std::size_t users = 0;
        Block* next_spare = nullptr;
    };

    void* do_allocate(std::size_t bytes, std::size_t alignment) override;
    void do_deallocate(void* start, std::size_t bytes, std::size_t alignment) override;
    bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
    void start_block();
    void release(Block* block);

    Block* current_ = nullptr; // the arena is one of its users
    std::size_t filled_ = block_bytes;
    Block* spares_ = nullptr;
    std::size_t blocks_in_use_ = 0;
};

} // namespace outbox
