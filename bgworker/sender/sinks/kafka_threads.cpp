#include "bgworker/sender/sinks/kafka_threads.hpp"

#include <cstdlib>

#include <poll.h>

#include "bgworker/sender/signals.hpp"

namespace outbox {
namespace {

thread_local bool is_broker_thread = false;
thread_local int fruitless_polls = 0;

rd_kafka_resp_err_t on_thread_start(rd_kafka_t*, rd_kafka_thread_type_t type, const char*, void*) {
    signals::catch_faults_in_this_thread();
    is_broker_thread = type == RD_KAFKA_THREAD_BROKER;
    return RD_KAFKA_RESP_ERR_NO_ERROR;
}

rd_kafka_resp_err_t on_new(rd_kafka_t* client, const rd_kafka_conf_t*, void*, char*, std::size_t) {
    return rd_kafka_interceptor_add_on_thread_start(client, "pg_outbox", on_thread_start, nullptr);
}

} // namespace

void tame_kafka_threads(rd_kafka_conf_t& conf) {
    rd_kafka_conf_interceptor_add_on_new(&conf, "pg_outbox", on_new, nullptr);
}

// While an idempotent producer has messages queued behind an unanswered request, librdkafka 2.0 polls with
// no timeout in a loop, and takes a whole core for as long as a backlog drains or a broker hangs. No property
// prevents it, so this replaces poll() in the sender: such a loop waits for the answer or for new work.
// It hides the library's timers, so it waits only a millisecond at first, and longer as a hang goes on.
[[gnu::visibility("default")]] int calm_poll(pollfd* descriptors, nfds_t count, int timeout) __asm__("poll");

int calm_poll(pollfd* descriptors, nfds_t count, int timeout) {
    constexpr int tolerated = 2;
    constexpr int polls_per_step = 4;
    constexpr int longest_wait = 50;
    const bool spinning = is_broker_thread && timeout == 0 && fruitless_polls >= tolerated;
    const long milliseconds = spinning ? 1 + fruitless_polls / polls_per_step : timeout;
    const timespec limit{milliseconds / 1000, milliseconds % 1000 * 1'000'000};

    const int ready = ppoll(descriptors, count, timeout < 0 ? nullptr : &limit, nullptr);
    if (ready != 0 || timeout != 0)
        fruitless_polls = 0;
    else if (fruitless_polls < (longest_wait - 1) * polls_per_step)
        ++fruitless_polls;
    return ready;
}

// What a library built with _FORTIFY_SOURCE calls instead, as Debian's is.
[[gnu::visibility("default")]] int calm_checked_poll(pollfd* descriptors, nfds_t count, int timeout,
                                                     std::size_t room) __asm__("__poll_chk");

int calm_checked_poll(pollfd* descriptors, nfds_t count, int timeout, std::size_t room) {
    if (room / sizeof(pollfd) < count)
        std::abort();
    return calm_poll(descriptors, count, timeout);
}

} // namespace outbox
