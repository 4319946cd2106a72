#include "common/json/jsonb_stand_ins.hpp"

#include <string>

#include <gtest/gtest.h>

namespace outbox::json {
namespace {

std::string with_stand_ins(std::string_view text, HasCharacter has_character = nullptr) {
    Buffer out;
    const bool needed = write_with_stand_ins(out, text, has_character);
    EXPECT_EQ(needed, !out.empty());
    return std::string(out.view());
}

std::string without_stand_ins(std::string_view text) {
    Buffer out;
    write_without_stand_ins(out, text);
    return std::string(out.view());
}

TEST(JsonbStandIns, AreNotWrittenForWhatJsonbHolds) {
    for (const char* text :
         {R"({"a": [1, -2.5e+3, true, null]})", R"("\\u0000 \ud83d\ude00 \u00e9 <U+0000>")", "1e131071",
          "-1E+131071", "1.5e-16382", "0"})
        EXPECT_EQ(with_stand_ins(text), "") << text;
}

TEST(JsonbStandIns, GoThereAndBack) {
    for (const auto& [text, expected] : std::initializer_list<std::pair<const char*, const char*>>{
             {R"({"a\u0000": "\\\u0000<"})", R"({"a<U+0000>": "\\<U+0000><"})"},
             {R"(["\ud800", "\uDC00\ud800\n", "\ud800\ud83d\ude00"])",
              R"(["<U+d800>", "<U+DC00><U+d800>\n", "<U+d800>\ud83d\ude00"])"},
             {"[1e131072,1.5e-16383, 1e99999999999]",
              R"(["<number 1e131072>","<number 1.5e-16383>", "<number 1e99999999999>"])"}}) {
        EXPECT_EQ(with_stand_ins(text), expected);
        EXPECT_EQ(without_stand_ins(expected), text);
    }
}

TEST(JsonbStandIns, FollowTheEncoding) {
    EXPECT_EQ(
        with_stand_ins(R"("\u0041\u00e9\u20ac\ud83d\ude00")", [](std::string_view c) { return c == "é"; }),
        R"("\u0041\u00e9<U+20ac><U+d83d><U+de00>")");
}

TEST(JsonbStandIns, LeaveTextThatLooksLikeOne) {
    EXPECT_EQ(without_stand_ins(with_stand_ins(R"(["\u0000", "<U+0041>", "<number 1>"])")),
              R"(["\u0000", "\u003cU+0041>", "\u003cnumber 1>"])");
    const char* others = R"({"<number 1>": ["<number 1-1>", "<number >", "<U+12>", "<U+zzzz>", "<"]})";
    EXPECT_EQ(without_stand_ins(others), others);
}

} // namespace
} // namespace outbox::json
