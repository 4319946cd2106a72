#pragma once

#include "bgworker/relay/relay_status.hpp"
#include "engine/delivery/interfaces.hpp"

namespace outbox {

// What a background worker gives the delivery policy: its latch, the log, shared memory and child processes.
class RelayHost final : public DeliveryHost, public SenderLauncher {
public:
    explicit RelayHost(RelayStatus status) : status_(status) {}

    Instant now() const override;
    std::int64_t wall_time() const override;
    std::string time_text(std::int64_t wall_time) const override;
    void sleep(Milliseconds timeout) override;
    void check_interrupts() override;
    void restart() override;
    std::string printable(std::string_view utf8) const override;
    void log(LogLevel level, const std::string& message, const std::string& hint) override;
    void publish(const DeliveryStatus& status) override;
    void publish_counters(const Counters& counters) override;

    std::unique_ptr<SenderChannel> launch(const std::string& stream) override;
    Milliseconds timeout() const override;

private:
    RelayStatus status_;
};

} // namespace outbox
