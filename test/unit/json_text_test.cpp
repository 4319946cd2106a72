#include "common/json/json_text.hpp"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "common/error.hpp"
#include "common/limits.hpp"

namespace outbox {
namespace {

std::string written(void (*write)(Buffer&, std::string_view), std::string_view text) {
    Buffer out;
    write(out, text);
    return std::string(out.view());
}

std::string nested(int depth) {
    return std::string(depth, '[') + std::string(depth, ']');
}

TEST(JsonText, EscapesEveryByteAtEveryPlace) {
    for (std::size_t size = 0; size <= 35; ++size) {
        const std::string plain(size, 'x');
        ASSERT_EQ(written(json::write_string, plain), '"' + plain + '"');
        for (std::size_t place = 0; place < size; ++place)
            for (int byte = 0; byte < 128; ++byte) {
                std::string text = plain;
                text[place] = static_cast<char>(byte);
                ASSERT_EQ(written(json::write_string, text), nlohmann::json(text).dump());
            }
    }
}

TEST(JsonText, PassesHighBytesThrough) {
    EXPECT_EQ(written(json::write_string, "\x80\xff caf\xe9 in LATIN1"), "\"\x80\xff caf\xe9 in LATIN1\"");
}

TEST(JsonText, AcceptsValidJson) {
    for (const char* text : {"0", "-0.0e-0", "1E+400", " true ", "null", R"("\u0000\ud800\/")", "[]", "{ }",
                             R"({"a":[1,{"b":{}},[]],"a":false})", "\t[\r\n1 , 2 ]\n"})
        EXPECT_NO_THROW(json::validate(text)) << text;
}

TEST(JsonText, RefusesInvalidJson) {
    for (const char* text :
         {"",      " ",       "01",          "-",     "1.",       ".5",        "1e",
          "+1",    "tru",     "truex",       "NaN",   "1 2",      "[",         "]",
          "[1,]",  "[,1]",    "[1}",         "{1:2}", R"({"a"})", R"({"a":})", R"({"a":1,})",
          R"("a)", R"("\x")", R"("\u12g4")", "\"\\",  "\"\n\"",   "'a'"})
        EXPECT_THROW(json::validate(text), BadEvent) << text;
    EXPECT_THROW(json::validate(std::string_view("1\0", 2)), BadEvent);
}

TEST(JsonText, ErrorGivesThePlaceButNotTheText) {
    try {
        json::validate(R"({"password": hunter2})");
        FAIL();
    } catch (const BadEvent& error) {
        EXPECT_STREQ(error.what(), "text is not valid JSON at byte 14");
    }
}

TEST(JsonText, LimitsDepth) {
    for (const auto check : {json::validate, json::check_depth}) {
        EXPECT_NO_THROW(check(nested(limits::nesting_depth)));
        EXPECT_NO_THROW(check('[' + nested(limits::nesting_depth - 1) + ",{}]"));
        EXPECT_NO_THROW(check(R"("\")" + nested(limits::nesting_depth + 1) + '"'));
        EXPECT_THROW(check(nested(limits::nesting_depth + 1)), BadEvent);
        EXPECT_THROW(check(nested(1000000)), BadEvent);
    }
}

TEST(JsonText, FoldsLines) {
    std::string text = "\n{\r\n  \"a long member name\": \"\\n\"\n}\n";
    json::fold_lines(text.data(), text.size());
    EXPECT_EQ(text, " {    \"a long member name\": \"\\n\" } ");
}

TEST(JsonText, WritesAscii) {
    EXPECT_EQ(written(json::write_ascii, "\"aé€😀\""), R"("a\u00e9\u20ac\ud83d\ude00")");
}

TEST(JsonText, Unescapes) {
    EXPECT_EQ(written(json::write_unescaped, R"("")"), "");
    EXPECT_EQ(written(json::write_unescaped, R"("\\a\"\/\b\f\n\r\t\u0041\u00E9\u20ac\ud83d\ude00")"),
              "\\a\"/\b\f\n\r\tAé€😀");
    for (const char* text : {R"("\ud83d")", R"("\ude00")", R"("\ud83dx")", R"("\ud83d\u0041")"})
        EXPECT_THROW(written(json::write_unescaped, text), BadEvent) << text;
}

TEST(JsonText, WalksMembers) {
    const std::string_view object = R"( { "a\"" : [1, {"b": "]}"}] ,"c":-1.5e3 , "d":"x,\\","e":null})";
    ASSERT_TRUE(json::is_object(object));
    std::string seen;
    for (json::Members members(object); const auto member = members.next();)
        seen.append(member->name).append("=").append(member->value).append(";");
    EXPECT_EQ(seen, R"("a\""=[1, {"b": "]}"}];"c"=-1.5e3;"d"="x,\\";"e"=null;)");
    EXPECT_FALSE(json::Members("{ }").next());
    EXPECT_FALSE(json::is_object(" [{}]"));
}

} // namespace
} // namespace outbox
