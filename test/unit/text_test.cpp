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

TEST(Text, ParsesOnlyCanonicalUuids) {
    for (const char* text : {"", "6ba7b8109dad11d180b400c04fd430c8", "6ba7b810-9dad-11d1-80b4-00c04fd430cg",
                             "6ba7b810-9dad-11d1-80b4+00c04fd430c8", "-ba7b810-9dad-11d1-80b4-00c04fd430c8"})
        EXPECT_FALSE(parse_uuid(text)) << text;
}

TEST(Text, UuidsAsInRfc9562) {
    const Uuid dns = parse_uuid("6BA7B810-9dad-11d1-80b4-00c04fd430c8").value();
    EXPECT_EQ(text_of(write_uuid, uuid_v5(dns, "www.example.com")), "2ed6657d-e927-568b-95e1-2665a8aea6a2");

    constexpr std::int64_t time = 1645557742000000;
    const Uuid random = parse_uuid("ffffffff-ffff-ffff-d8c4-dc0c0c07398f").value();
    EXPECT_EQ(text_of(write_uuid, uuid_v7(time + 500, random)), "017f22e2-79b0-7800-98c4-dc0c0c07398f");
    EXPECT_LT(uuid_v7(time + 998, random), uuid_v7(time + 999, Uuid{}));
}

} // namespace
} // namespace outbox
