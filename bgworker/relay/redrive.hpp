#pragma once

#include "bgworker/relay/delivery.hpp"
#include "bgworker/relay/relay_task.hpp"
#include "bgworker/relay/stream_store.hpp"

namespace outbox {

// Sends the dead letters that redrive() has asked for, and those still due at their dead_letter_topic.
class Redrive final : public RelayTask {
public:
    Redrive(const StreamConfig& config, Delivery& delivery) : config_(config), delivery_(delivery) {}

    void run() override;
    void save_progress() override;

private:
    using Letter = StreamStore::Letter;
    struct Sent {
        const Letter* letter;
        std::uint64_t number;
        bool is_refused; // at its dead_letter_topic
    };

    void send(const Letter& letter, bool as_notice);
    void await_answers();

    const StreamConfig& config_;
    Delivery& delivery_;
    std::vector<Letter> letters_;
    std::vector<Sent> sent_;
};

} // namespace outbox
