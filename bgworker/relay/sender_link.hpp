#pragma once

#include "bgworker/relay/stream_config.hpp"
#include "bgworker/worker.hpp"
#include "common/frames.hpp"
#include "pg/sender_process.hpp"

namespace outbox {

// Frames to and from one sender process.
class SenderLink {
public:
    explicit SenderLink(const StreamConfig& config);

    pid_t pid() const { return process_.pid(); }
    Buffer& output() { return output_; }

    // Writes and reads what it can without waiting. False once the sender is gone.
    bool exchange(const std::function<void(const frames::Frame&)>& handle);
    void wait(worker::Milliseconds timeout) const;

    // Counts from now, or from the next frame that arrives.
    void expect_answers() { last_heard_ = worker::Clock::now(); }
    worker::Clock::duration silence() const { return worker::Clock::now() - last_heard_; }

    // What is still unwritten is never sent.
    void end_input();

private:
    pg::SenderProcess process_;
    worker::SocketWait socket_wait_{process_.socket()};
    Buffer output_;
    Buffer input_;
    std::size_t written_ = 0;
    worker::Clock::time_point last_heard_ = worker::Clock::now();
};

} // namespace outbox
