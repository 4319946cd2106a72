// The ceiling for a drain: librdkafka alone, with the Kafka sink's settings and messages that are ready.
// usage: bench_producer SINK_OPTIONS TOPIC EVENT_TYPE FILE, where FILE has lines of id, key and body with
// tabs between them. It prints a line once all are acknowledged, and ends when its input does.
#include <cstdio>
#include <iostream>
#include <stdexcept>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bgworker/sender/sinks/kafka_properties.hpp"
#include "bgworker/sender/sinks/kafka_threads.hpp"

namespace {

std::string_view map_file(const char* path) {
    const int file = open(path, O_RDONLY);
    const auto size = static_cast<std::size_t>(lseek(file, 0, SEEK_END));
    void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    if (start == MAP_FAILED)
        throw std::runtime_error(std::string("cannot read ") + path);
    return {static_cast<const char*>(start), size};
}

std::string_view take_until(std::string_view& rest, char end) {
    const std::string_view field = rest.substr(0, rest.find(end));
    rest.remove_prefix(std::min(field.size() + 1, rest.size()));
    return field;
}

void note_failure(rd_kafka_t* /*producer*/, const rd_kafka_message_t* message, void* failure) {
    if (message->err != RD_KAFKA_RESP_ERR_NO_ERROR)
        *static_cast<rd_kafka_resp_err_t*>(failure) = message->err;
}

void produce_all(const char* options, const char* topic_name, const char* type, std::string_view rest) {
    rd_kafka_resp_err_t failure = RD_KAFKA_RESP_ERR_NO_ERROR;
    outbox::KafkaConf conf = outbox::KafkaProperties(options).make_conf();
    rd_kafka_conf_set_opaque(conf.get(), &failure);
    rd_kafka_conf_set_dr_msg_cb(conf.get(), note_failure);
    outbox::tame_kafka_threads(*conf);
    const outbox::KafkaClient producer = outbox::make_producer(std::move(conf));
    const std::unique_ptr<rd_kafka_topic_t, outbox::KafkaDeleter<rd_kafka_topic_destroy>> topic(
        rd_kafka_topic_new(producer.get(), topic_name, nullptr));

    while (!rest.empty() && failure == RD_KAFKA_RESP_ERR_NO_ERROR) {
        const std::string_view id = take_until(rest, '\t');
        const std::string_view key = take_until(rest, '\t');
        const std::string_view body = take_until(rest, '\n');
        const auto produce = [&] {
            return rd_kafka_producev(
                producer.get(), RD_KAFKA_V_RKT(topic.get()), RD_KAFKA_V_KEY(key.data(), key.size()),
                RD_KAFKA_V_VALUE(const_cast<char*>(body.data()), body.size()),
                RD_KAFKA_V_HEADER("id", id.data(), static_cast<ssize_t>(id.size())),
                RD_KAFKA_V_HEADER("type", type, -1), RD_KAFKA_V_HEADER("op", "create", -1), RD_KAFKA_V_END);
        };
        rd_kafka_resp_err_t error = produce();
        for (; error == RD_KAFKA_RESP_ERR__QUEUE_FULL; error = produce())
            rd_kafka_poll(producer.get(), 1);
        if (error != RD_KAFKA_RESP_ERR_NO_ERROR)
            failure = error;
    }
    rd_kafka_flush(producer.get(), -1);
    if (failure != RD_KAFKA_RESP_ERR_NO_ERROR)
        throw std::runtime_error(rd_kafka_err2str(failure));
    std::cout << "done" << std::endl;
    std::cin.get();
}

} // namespace

int main(int argc, char** argv) {
    try {
        if (argc != 5)
            throw std::runtime_error("usage: bench_producer SINK_OPTIONS TOPIC EVENT_TYPE FILE");
        produce_all(argv[1], argv[2], argv[3], map_file(argv[4]));
        return 0;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return 1;
    }
}
