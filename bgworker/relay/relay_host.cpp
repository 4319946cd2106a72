#include "bgworker/relay/relay_host.hpp"

#include "bgworker/worker.hpp"
#include "pg/report.hpp"
#include "pg/sender_process.hpp"
#include "pg/settings.hpp"
#include "pg/time.hpp"

extern "C" {
#include "storage/latch.h"
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

class ProcessChannel final : public SenderChannel {
public:
    explicit ProcessChannel(const std::string& stream) : process_({"--stream", stream}) {}

    int pid() const override { return process_.pid(); }
    std::size_t write(std::string_view bytes) override { return process_.write(bytes); }
    bool read(Buffer& input) override { return process_.read(input); }
    void wait(Milliseconds timeout, bool has_output) override {
        socket_wait_.wait(timeout, WL_SOCKET_READABLE | (has_output ? WL_SOCKET_WRITEABLE : 0));
    }
    void end_input() override { process_.end_input(); }

private:
    pg::SenderProcess process_;
    worker::SocketWait socket_wait_{process_.socket()};
};

} // namespace

Instant RelayHost::now() const {
    return worker::Clock::now();
}

std::int64_t RelayHost::wall_time() const {
    return GetCurrentTimestamp();
}

std::string RelayHost::time_text(std::int64_t wall_time) const {
    return pg::utc_text(wall_time);
}

void RelayHost::sleep(Milliseconds timeout) {
    worker::wait(timeout);
}

void RelayHost::check_interrupts() {
    worker::check_interrupts();
}

void RelayHost::restart() {
    throw worker::Stop();
}

std::string RelayHost::printable(std::string_view utf8) const {
    return pg::printable(utf8);
}

void RelayHost::log(LogLevel level, const std::string& message, const std::string& hint) {
    pg::report(level == LogLevel::warning ? WARNING : LOG, message, hint);
}

void RelayHost::publish(const DeliveryStatus& status) {
    status_.update([&](pg::shared::Activity& activity) {
        if (activity.counters.delivered != status.counters.delivered || status.outdates_last_failure)
            activity.failure.assign("");
        activity.state = status.state;
        activity.sender_pid = status.sender_pid;
        activity.counters = status.counters;
        activity.awaits_sink = status.awaits_sink;
        activity.behind_since = status.behind_since;
        activity.reported_at = status.reported_at;
        activity.trouble.assign(status.trouble);
        activity.blocked_event_id.assign(status.event_id);
    });
}

void RelayHost::publish_counters(const Counters& counters) {
    status_.update([&](pg::shared::Activity& activity) { activity.counters = counters; });
}

std::unique_ptr<SenderChannel> RelayHost::launch(const std::string& stream) {
    return std::make_unique<ProcessChannel>(stream);
}

Milliseconds RelayHost::timeout() const {
    return Milliseconds(pg::settings::sender_timeout_ms);
}

} // namespace outbox
