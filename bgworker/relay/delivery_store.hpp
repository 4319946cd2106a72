#pragma once

#include "bgworker/relay/stream_store.hpp"
#include "engine/delivery/interfaces.hpp"

extern "C" {
#include "access/xlogdefs.h"
}

namespace outbox {

// The transactions of the delivery policy.
class DeliveryStore final : public PolicyStore {
public:
    explicit DeliveryStore(const StreamConfig& config) : config_(config) {}

    std::map<OnError, std::uint32_t> take_over() override;
    void store_last_bad_event(OnError action, const std::optional<std::string>& cause,
                              std::uint32_t type_hash, bool is_ongoing) override;
    void store_dead_letters(std::span<const DeadLetter> letters) override;
    void withdraw_skip(const std::string& event_id) override;

    XLogRecPtr dead_letters_lsn() const { return dead_letters_lsn_; }

private:
    const StreamConfig& config_;
    StreamStore store_{config_.slot_name};
    XLogRecPtr dead_letters_lsn_ = InvalidXLogRecPtr;
};

} // namespace outbox
