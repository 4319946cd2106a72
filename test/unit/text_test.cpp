#include "common/text.hpp"

#include <limits>

#include <gtest/gtest.h>

#include "common/error.hpp"

namespace outbox {
namespace {

template <typename Write, typename Value>
std::string text_of(Write write, const Value& value) {
    Buffer out;
    write(out, value);
    return std::string(out.view());
}

TEST(Text, Integers) {
    EXPECT_EQ(text_of(write_integer, 0), "0");
    EXPECT_EQ(text_of(write_integer, std::numeric_limits<std::int64_t>::min()), "-9223372036854775808");
}

TEST(Text, Base64AsInRfc4648) {
    EXPECT_EQ(text_of(write_base64, ""), "");
    EXPECT_EQ(text_of(write_base64, "foob"), "Zm9vYg==");
    EXPECT_EQ(text_of(write_base64, "fooba"), "Zm9vYmE=");
    EXPECT_EQ(text_of(write_base64, "foobar"), "Zm9vYmFy");
    EXPECT_EQ(text_of(write_base64, "\xfb\xff\xfe"), "+//+");
}

TEST(Text, Timestamps) {
    constexpr std::int64_t first = -62135596800000000;
    constexpr std::int64_t last = 253402300799999999;
    EXPECT_EQ(text_of(write_timestamp, -1), "1969-12-31T23:59:59.999999Z");
    EXPECT_EQ(text_of(write_timestamp, 1709210096000120), "2024-02-29T12:34:56.000120Z");
    EXPECT_EQ(text_of(write_timestamp, first), "0001-01-01T00:00:00.000000Z");
    EXPECT_EQ(text_of(write_timestamp, last), "9999-12-31T23:59:59.999999Z");
    for (const std::int64_t outside : {first - 1, last + 1, std::numeric_limits<std::int64_t>::min()})
        EXPECT_THROW(text_of(write_timestamp, outside), BadEvent);
}

TEST(Text, Utf8) {
    const std::string padding(20, 'x');
    for (const char* valid :
         {"", "\xc2\x80", "\xe0\xa0\x80", "\xed\x9f\xbf", "\xf0\x90\x80\x80", "\xf4\x8f\xbf\xbf"})
        EXPECT_TRUE(is_utf8(padding + valid));
    for (const char* invalid : {"\x80", "\xc1\xbf", "\xc2", "\xc2x", "\xe0\x9f\xbf", "\xed\xa0\x80",
                                "\xf0\x8f\xbf\xbf", "\xf4\x90\x80\x80", "\xff"}) {
        EXPECT_FALSE(is_utf8(padding + invalid));
        EXPECT_FALSE(is_utf8(invalid + padding));
    }
}

TEST(Text, RecognisesOnlyCanonicalUuids) {
    for (const char* text : {"", "6ba7b8109dad11d180b400c04fd430c8", "6ba7b810-9dad-11d1-80b4-00c04fd430cg",
                             "6ba7b810-9dad-11d1-80b4+00c04fd430c8", "-ba7b810-9dad-11d1-80b4-00c04fd430c8"})
        EXPECT_FALSE(is_uuid(text)) << text;

    const std::string valid = "6BA7B810-9dad-11d1-80b4-00c04fd430c8";
    for (std::size_t place = 0; place < valid.size(); ++place)
        for (int byte = 0; byte < 256; ++byte) {
            std::string text = valid;
            text[place] = static_cast<char>(byte);
            EXPECT_EQ(is_uuid(text), valid[place] == '-' ? byte == '-' : std::isxdigit(byte) != 0) << text;
        }
}

TEST(Text, UuidsAsInRfc9562) {
    const Uuid dns = {0x6b, 0xa7, 0xb8, 0x10, 0x9d, 0xad, 0x11, 0xd1,
                      0x80, 0xb4, 0x00, 0xc0, 0x4f, 0xd4, 0x30, 0xc8};
    EXPECT_EQ(text_of(write_uuid, uuid_v5(dns, "www.example.com")), "2ed6657d-e927-568b-95e1-2665a8aea6a2");

    constexpr std::int64_t time = 1645557742000000;
    const Uuid random = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff,
                         0xd8, 0xc4, 0xdc, 0x0c, 0x0c, 0x07, 0x39, 0x8f};
    EXPECT_EQ(text_of(write_uuid, uuid_v7(time + 500, random)), "017f22e2-79b0-7800-98c4-dc0c0c07398f");
    EXPECT_LT(uuid_v7(time + 998, random), uuid_v7(time + 999, Uuid{}));
}

} // namespace
} // namespace outbox
