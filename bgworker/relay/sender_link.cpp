#include "bgworker/relay/sender_link.hpp"

extern "C" {
#include "storage/latch.h"
}

namespace outbox {

SenderLink::SenderLink(const StreamConfig& config) : process_({"--stream", config.name}) {
    frames::write(output_, frames::Configure{.stream = config.name,
                                             .kind = config.sink_kind,
                                             .options = config.sink_options,
                                             .batch_size = config.batch_size,
                                             .body_options = config.body_options});
}

bool SenderLink::exchange(const std::function<void(const frames::Frame&)>& handle) {
    if (written_ < output_.size())
        written_ += process_.write(output_.view().substr(written_));
    // Moving the rest forward only now and then keeps a large message from being copied over and over.
    if (written_ > 0 && written_ >= output_.size() / 2)
        output_.erase_front(std::exchange(written_, 0));

    const std::size_t known = input_.size();
    const bool is_alive = process_.read(input_);
    if (input_.size() > known) {
        expect_answers();
        std::string_view rest = input_.view();
        while (const std::optional<frames::Frame> frame = frames::take(rest))
            handle(*frame);
        input_.erase_front(input_.size() - rest.size());
    }
    return is_alive;
}

void SenderLink::wait(worker::Milliseconds timeout) const {
    socket_wait_.wait(timeout, WL_SOCKET_READABLE | (output_.empty() ? 0 : WL_SOCKET_WRITEABLE));
}

void SenderLink::end_input() {
    output_.clear();
    written_ = 0;
    process_.end_input();
}

} // namespace outbox
