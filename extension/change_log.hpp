#pragma once

#include "pg/server.hpp"

#include <cstdint>

#include "common/buffer.hpp"

extern "C" {
#include "access/xact.h"
#include "storage/buffile.h"
}

namespace outbox {

// For the fixed part of a record. It has no padding, whose bytes would be undefined.
template <typename Plain>
std::string_view bytes_of(const Plain& value) {
    static_assert(std::has_unique_object_representations_v<Plain>);
    return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

template <typename Plain>
Plain from_bytes(const char* bytes) {
    Plain value{};
    memcpy(&value, bytes, sizeof(value));
    return value;
}

// Records that one transaction keeps for later. They move to a temporary file once there are many, and a
// subtransaction's abort undoes both appending and taking. Used inside pg::call().
class ChangeLog {
public:
    struct Range {
        std::uint64_t begin;
        std::uint64_t end;
    };

    ChangeLog();
    ChangeLog(const ChangeLog&) = delete;
    ChangeLog& operator=(const ChangeLog&) = delete;
    ~ChangeLog();

    // With `skip_repeat`, nothing happens if the last record that is not yet taken is the same.
    void append(std::string_view record, bool skip_repeat);

    bool has_untaken() const { return untaken_ < size(); }
    // The records since the last call. They stay readable.
    Range take();
    // The same for those that `wanted` chooses. The others stay for a later call, in their order.
    template <typename Wanted>
    Range take_if(Wanted wanted) {
        const Range all = take();
        const auto append_again = [&](bool chosen) {
            for (std::uint64_t position = all.begin; position < all.end;) {
                CHECK_FOR_INTERRUPTS();
                const std::uint64_t start = position + sizeof(Length);
                char* record = read(position);
                if (wanted(record) == chosen)
                    append({record, position - start}, false);
                pfree(record);
            }
        };
        append_again(true);
        const Range chosen = take();
        append_again(false);
        return chosen;
    }
    // The record at `position`, in the current memory context. Moves `position` on to the next.
    char* read(std::uint64_t& position);

    // Once all records are taken and read: frees the room of those that no rollback can bring back.
    void forget_all();

    // Before a commit. An abort closes the files by itself.
    static void close_all();

private:
    using Length = std::uint32_t;

    // How things stood before a subtransaction first changed them.
    struct Mark {
        SubTransactionId id;
        std::uint64_t untaken;
        std::uint64_t size;
    };

    std::uint64_t size() const { return spilled_ + recent_.size(); }
    static void after_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void*);
    void commit_subtransaction(SubTransactionId id, SubTransactionId parent) noexcept;
    void abort_subtransaction(SubTransactionId id) noexcept;
    void shrink(std::uint64_t size) noexcept;
    void mark();
    void spill();
    void seek(std::uint64_t position);
    void copy(void* to, std::uint64_t position, std::size_t length);

    BufFile* file_ = nullptr;
    std::uint64_t spilled_ = 0; // bytes of the file that count
    Buffer recent_;             // what follows them
    std::size_t last_length_ = 0;
    std::uint64_t untaken_ = 0;
    std::vector<Mark> marks_;
};

} // namespace outbox
