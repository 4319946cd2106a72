#include "common/arena.hpp"

#include <list>
#include <random>
#include <string>

#include <gtest/gtest.h>

namespace outbox {
namespace {

TEST(Arena, KeepsEveryMessageWholeInAnyOrderOfRelease) {
    std::mt19937 random(3);
    Arena arena;
    std::list<std::pair<std::string, std::pmr::string>> messages;
    for (int round = 0; round < 5000; ++round) {
        const std::string text(random() % (round % 10 == 0 ? 20'000 : 900), static_cast<char>(round));
        messages.emplace_back(text, std::pmr::string(text, &arena));
        if (messages.size() < 300)
            continue;
        const auto gone = std::next(messages.begin(), static_cast<int>(random() % 100));
        ASSERT_EQ(gone->first, std::string_view(gone->second));
        messages.erase(gone);
    }
    EXPECT_GT(arena.bytes_in_use(), Arena::block_bytes);
    messages.clear();
    EXPECT_EQ(arena.bytes_in_use(), Arena::block_bytes);
}

} // namespace
} // namespace outbox
