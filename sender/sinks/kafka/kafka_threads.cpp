#include "sender/sinks/kafka/kafka_threads.hpp"

#include "sender/signals.hpp"

namespace outbox {
namespace {

rd_kafka_resp_err_t on_thread_start(rd_kafka_t*, rd_kafka_thread_type_t, const char*, void*) {
    signals::catch_faults_in_this_thread();
    return RD_KAFKA_RESP_ERR_NO_ERROR;
}

rd_kafka_resp_err_t on_new(rd_kafka_t* client, const rd_kafka_conf_t*, void*, char*, std::size_t) {
    return rd_kafka_interceptor_add_on_thread_start(client, "pg_outbox", on_thread_start, nullptr);
}

} // namespace

void tame_kafka_threads(rd_kafka_conf_t& conf) {
    rd_kafka_conf_interceptor_add_on_new(&conf, "pg_outbox", on_new, nullptr);
}

} // namespace outbox
