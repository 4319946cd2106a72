#include "common/sink_calls.hpp"

#include <gtest/gtest.h>

namespace outbox {
namespace {

TEST(SinkCalls, FindsTheArgumentsOfACall) {
    for (const std::string_view sql : {
             "SELECT outbox.create_sink(SECRET",
             "select \"outbox\".\"alter_sink\"\n(SECRET",
             "SELECT OUTBOX.CREATE_SINK (SECRET",
             "/* a /* b */ c */ SELECT create_sink(SECRET",
             "-- it's new\nSELECT create_sink(SECRET",
             "SELECT '--', \"/*\", $a$ -- $$ $a$, $1, create_sink(SECRET",
             R"(SELECT E'\' -- ', create_sink(SECRET)",
             "DO $$ BEGIN PERFORM create_sink(SECRET",
             "DO 'BEGIN PERFORM create_sink(SECRET",
         })
        EXPECT_EQ(find_sink_arguments(sql), sql.find("SECRET")) << sql;
}

TEST(SinkCalls, PassesOverWhatIsNoCall) {
    for (const std::string_view sql :
         {"", "SELECT 1/0 /* create_sink(x) */", "SELECT 'a' -- alter_sink(x)", "/* /* */ create_sink(x) */",
          "SELECT $$'$$ /* create_sink(x)", "SELECT create_sink", "Use create_sink().", "SELECT drop_sink(x)",
          "$", "'"})
        EXPECT_EQ(find_sink_arguments(sql), std::nullopt) << sql;
}

} // namespace
} // namespace outbox
