#pragma once

#include <functional>
#include <memory>

#include "common/frames.hpp"
#include "engine/delivery/interfaces.hpp"

namespace outbox {

// Frames to and from one sender process.
class SenderLink {
public:
    SenderLink(const StreamSettings& settings, const DeliveryHost& host, SenderLauncher& senders);

    int pid() const { return channel_->pid(); }
    Buffer& output() { return output_; }

    // Writes and reads what it can without waiting. False once the sender is gone.
    bool exchange(const std::function<void(const frames::Frame&)>& handle);
    void wait(Milliseconds timeout) const;

    // Starts silence() anew, as does each frame that arrives.
    void expect_answers() { last_heard_ = host_.now(); }
    Instant::duration silence() const { return host_.now() - last_heard_; }

    // What is still unwritten is never sent.
    void end_input();

private:
    const DeliveryHost& host_;
    std::unique_ptr<SenderChannel> channel_;
    Buffer output_;
    Buffer input_;
    std::size_t written_ = 0;
    Instant last_heard_ = host_.now();
};

} // namespace outbox
