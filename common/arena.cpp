#include "common/arena.hpp"

#include <algorithm>
#include <cstdint>
#include <new>
#include <utility>

namespace outbox {
namespace {

// So that the start of a block follows from any address in it.
constexpr std::align_val_t block_alignment{Arena::block_bytes};
constexpr std::size_t cache_line = 64;

bool fits_a_block(std::size_t bytes, std::size_t alignment) {
    return bytes > 0 && bytes <= Arena::block_bytes / 8 && alignment == 1;
}

} // namespace

Arena::~Arena() {
    if (current_ != nullptr)
        release(current_);
    while (spares_ != nullptr)
        ::operator delete(std::exchange(spares_, spares_->next_spare), block_alignment);
}

void* Arena::do_allocate(std::size_t bytes, std::size_t alignment) {
    if (!fits_a_block(bytes, alignment))
        return std::pmr::new_delete_resource()->allocate(bytes, alignment);
    if (bytes > block_bytes - filled_)
        start_block();
    ++current_->users;
    char* const block = reinterpret_cast<char*>(current_);
    const std::size_t start = std::exchange(filled_, filled_ + bytes);
    // The next message is likely as long, and would otherwise wait for each of its cache lines.
    for (std::size_t next = filled_; next < std::min(filled_ + bytes + cache_line, block_bytes);
         next += cache_line)
        __builtin_prefetch(block + next, 1);
    return block + start;
}

void Arena::do_deallocate(void* start, std::size_t bytes, std::size_t alignment) {
    if (!fits_a_block(bytes, alignment))
        return std::pmr::new_delete_resource()->deallocate(start, bytes, alignment);
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(start) % block_bytes;
    release(reinterpret_cast<Block*>(static_cast<char*>(start) - offset));
}

void Arena::start_block() {
    void* memory = spares_ != nullptr ? std::exchange(spares_, spares_->next_spare)
                                      : ::operator new(block_bytes, block_alignment);
    if (current_ != nullptr)
        release(current_);
    current_ = new (memory) Block{.users = 1};
    filled_ = sizeof(Block);
    ++blocks_in_use_;
}

void Arena::release(Block* block) {
    if (--block->users > 0)
        return;
    block->next_spare = std::exchange(spares_, block);
    --blocks_in_use_;
}

} // namespace outbox
