#include "sender/config/options.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include "sender/sinks/kafka/kafka.hpp"
#include "sender/sinks/kafka/kafka_errors.hpp"
#include "sender/sinks/kafka/kafka_properties.hpp"

namespace outbox {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using Cases = std::initializer_list<std::pair<std::string, std::string>>;

Options parse(const std::string& members) {
    return {"{" + members + "}",
            {{.name = "url", .type = OptionType::url},
             {.name = "mode", .choices = {"single", "batch"}},
             {.name = "requests", .type = OptionType::integer, .least = 1, .most = 64},
             {.name = "gzip", .type = OptionType::boolean},
             {.name = "token", .type = OptionType::secret},
             {.name = "headers", .type = OptionType::secret_map}}};
}

std::string complaint(const std::function<void()>& action) {
    try {
        action();
    } catch (const Error& error) {
        return error.what() + (" / " + error.hint());
    }
    return "accepted";
}

// Whatever goes wrong, the secret in these tests is never quoted.
auto says(const std::string& text) {
    return AllOf(HasSubstr(text), Not(HasSubstr("hunter2")));
}

void expect_refusals(const std::function<void(const std::string&)>& judge, Cases cases) {
    for (const auto& given : cases)
        EXPECT_THAT(complaint([&] { judge(given.first); }), says(given.second));
}

TEST(SinkOptions, ValuesHaveTheirTypesOrFallBack) {
    const Options options = parse(R"("requests": "8", "gzip": false, "mode": null, "token": "t")");
    EXPECT_EQ(options.integer("requests", 1), 8);
    EXPECT_FALSE(options.boolean("gzip", true));
    EXPECT_EQ(options.text("mode", "single"), "single");
    EXPECT_EQ(options.secret("token").value().value(), "t");
    EXPECT_TRUE(options.secret_map("headers").empty());
}

TEST(SinkOptions, BadOnesAreRefusedWithAHint) {
    const Cases cases = {
        {R"("tokn": "hunter2")", R"(unknown option "tokn" / Did you mean "token"?)"},
        {R"("mode": "bach")", R"(Did you mean "batch"?)"},
        {R"("requests": 65)", "cannot be 65 / Use a whole number from 1 to 64."},
        {R"("requests": 1.5)", "cannot be 1.5"},
        {R"("requests": 18446744073709551617)", "cannot be"},
        {R"("gzip": 1)", "Use true or false."},
        {R"("url": {"a": "hunter2"})", "must be a string, not an object"},
        {R"("url": "")", "is empty"},
        {R"("token": {"value": "hunter2"})", "neither a string nor a reference"},
        {R"("token": {"file": "/a", "env": "B"})", "neither a string nor a reference"},
        {R"("token": {"file": "hunter2"})", "not absolute"},
        {R"("token": "hunter2\u0000")", "zero byte"},
        {R"("headers": {"X-Key": ["hunter2"]})", R"("headers.X-Key")"},
        {R"("token": "hunter2)", "must be a JSON object"},
        {R"("token": )" + std::string(100'000, '['), "nested too deeply"},
    };
    expect_refusals(parse, cases);
}

TEST(SinkOptions, OnlyLiteralSecretsAreMasked) {
    EXPECT_EQ(parse(R"("token": "a", "headers": {"A": "b", "B": {"env": "C"}}, "gzip": true)").public_json(),
              R"({"gzip":true,"headers":{"A":"********","B":{"env":"C"}},"token":"********"})");
}

TEST(SinkOptions, CredentialsInUrlsAreMasked) {
    EXPECT_EQ(public_url("https://host/a@b"), "https://host/a@b");
    EXPECT_EQ(public_url("https://me:p@ss@host:1/a"), "https://********@host:1/a");
    EXPECT_EQ(public_url("http://host?key=a&b#c"), "http://host?key=********&********#********");
}

class SecretFile : public testing::Test {
protected:
    void TearDown() override { std::filesystem::remove(path_); }
    void write(const std::string& text) const { std::ofstream(path_) << text; }
    std::string failure() {
        return complaint([this] { secret_.value(); });
    }

    std::string path_ = testing::TempDir() + "pg_outbox-secret-" + std::to_string(getpid());
    Secret secret_ = parse(R"("token": {"file": ")" + path_ + R"("})").secret("token").value();
};

TEST_F(SecretFile, LosesOnlyWhatEditorsAdd) {
    write("\xEF\xBB\xBF one\ntwo \r\n\n");
    EXPECT_EQ(secret_.value(), " one\ntwo ");
}

TEST_F(SecretFile, IsReadAgainAfterASecondOrOnDemand) {
    const Instant start = Clock::now();
    write("first");
    EXPECT_EQ(secret_.value(start), "first");
    write("second");
    EXPECT_EQ(secret_.value(start + 999ms), "first");
    EXPECT_EQ(secret_.value(start + 1s), "second");
    write("third");
    secret_.expire();
    EXPECT_EQ(secret_.value(start + 1s), "third");
}

TEST_F(SecretFile, SaysWhyItCannotBeUsed) {
    EXPECT_THAT(failure(), says(path_ + R"(" of option "token": No such file)"));
    write("\n");
    EXPECT_THAT(failure(), says("is empty"));
    write("hunter2" + std::string(2'000'000, 'x'));
    EXPECT_THAT(failure(), says("larger than"));
    std::filesystem::remove(path_);
    ASSERT_EQ(mkfifo(path_.c_str(), S_IRWXU), 0);
    EXPECT_THAT(failure(), says("not a regular file"));
}

TEST(SecretVariable, ComesFromTheEnvironment) {
    Secret secret = parse(R"("token": {"env": "PG_OUTBOX_TEST_TOKEN"})").secret("token").value();
    EXPECT_THAT(complaint([&] { secret.value(); }), says("is not set"));
    setenv("PG_OUTBOX_TEST_TOKEN", "value\n", 1);
    EXPECT_EQ(secret.value(), "value");
    unsetenv("PG_OUTBOX_TEST_TOKEN");
}

std::string check_kafka(const std::string& members) {
    return check_kafka_sink(R"({"bootstrap.servers": "127.0.0.1:1", )" + members + "}");
}

TEST(KafkaOptions, TakeStringsNumbersBooleansAndReferences) {
    EXPECT_EQ(check_kafka(R"("acks": -1, "enable.idempotence": true, "compression.type": "lz4",
                             "client.id": {"env": "NAME"}, "sasl.oauthbearer.config": "hunter2")"),
              R"({"acks":-1,"bootstrap.servers":"127.0.0.1:1","client.id":{"env":"NAME"},)"
              R"("compression.type":"lz4","enable.idempotence":true,"sasl.oauthbearer.config":"********"})");
}

TEST(KafkaOptions, BadAndDangerousOnesAreRefused) {
    EXPECT_THAT(complaint([] { check_kafka_sink("{}"); }), says(R"("bootstrap.servers" is required)"));
    const Cases cases = {
        {R"("sasl.pasword": "hunter2")", R"(Did you mean "sasl.password"?)"},
        {R"("group.id": "g")", "unknown Kafka producer property"},
        {R"("topic.acks": 0)", "unknown Kafka producer property"},
        {R"("acks": 1)", R"(cannot be "1")"},
        {R"("acks": {"env": "ACKS"})", "cannot be a reference"},
        {R"("request.required.acks": "0")", "be lost"},
        {R"("enable.idempotence": false)", "be lost"},
        {R"("partitioner": "random")", "reordered"},
        {R"("delivery.timeout.ms": 1000)", "never expire"},
        {R"("plugin.library.paths": "/not/there.so")", "loads code"},
        {R"("ssl.engine.location": "/not/there.so")", "loads code"},
        {R"("ssl.providers": "legacy")", "loads code"},
        {R"("sasl.kerberos.kinit.cmd": "true")", "run a command"},
        {R"("delivery.report.only.error": true)", "manages it"},
        {R"("transactional.id": "t")", "is not allowed"},
        {R"("test.mock.num.brokers": 1)", "is not allowed"},
        {R"("linger.ms": "soon")", R"(cannot be "soon")"},
        {R"("max.in.flight": 6)", "must be set <= 5"},
        {R"("metadata.broker.list": "me:hunter2@127.0.0.1")", "cannot hold credentials"},
        {R"("sasl.password": "hunter2")", R"("security.protocol" is required)"},
        {R"("security.protocol": "SASL_SSL")", R"("sasl.mechanism" is required)"},
        {R"("security.protocol": "sasl_ssl", "sasl.mechanism": "plain")", "unknown SASL mechanism"},
        {R"("security.protocol": "sasl_ssl", "sasl.mechanism": "PLAIN")", R"("sasl.username" is required)"},
    };
    expect_refusals(check_kafka, cases);
}

// Whether the library lacks OIDC or the options do, no token would ever come.
TEST(KafkaOptions, OAuthBearerNeedsASourceOfTokens) {
    const std::string members = R"("security.protocol": "sasl_plaintext", "sasl.mechanism": "OAUTHBEARER")";
    const auto names_the_cause = testing::AllOf(HasSubstr("OAUTHBEARER"), HasSubstr("a token"));
    EXPECT_THAT(complaint([&] { check_kafka(members); }), names_the_cause);
    // A sink that is stored already has the same in its streams' status.
    EXPECT_THAT(complaint([&] {
                    KafkaProperties(R"({"bootstrap.servers": "127.0.0.1:1", )" + members + "}").make_conf();
                }),
                names_the_cause);
}

// No broker sends these: the library raises them.
TEST(KafkaErrors, LocalOnesAreOutages) {
    for (const rd_kafka_resp_err_t error :
         {RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC, RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION,
          RD_KAFKA_RESP_ERR__MSG_TIMED_OUT, RD_KAFKA_RESP_ERR__PURGE_QUEUE, RD_KAFKA_RESP_ERR__PURGE_INFLIGHT,
          RD_KAFKA_RESP_ERR__FATAL}) {
        const Outcome outcome = kafka_outcome(error, RD_KAFKA_RESP_ERR_NO_ERROR, "t");
        EXPECT_EQ(outcome.kind, Outcome::Kind::retry);
        EXPECT_THAT(outcome.cause, HasSubstr(rd_kafka_err2name(error)));
    }
}

} // namespace
} // namespace outbox
