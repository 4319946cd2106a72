// A relay's process: it runs the stream until it is stopped or fails, and leaves the cause in its status.
#include "bgworker/relay/relay.hpp"
#include "bgworker/workers.hpp"
#include "common/spelling.hpp"
#include "pg/report.hpp"

namespace outbox {
namespace {

// A fast shutdown waits for this.
constexpr worker::Milliseconds longest_finish{4000};

void report_failure(RelayStatus status, const std::string& stream, const std::string& failure) {
    bool is_news = false;
    status.update([&](pg::shared::Activity& activity) {
        const auto before = activity.failure;
        activity.failure.assign(failure);
        is_news = activity.failure.view() != before.view();
    });
    if (is_news)
        pg::report(WARNING,
                   "pg_outbox stream " + in_quotes(stream) + " cannot run, and will try again: " + failure);
}

} // namespace

void run_relay(Oid database, const char* slot_name) {
    const std::optional<RelayStatus> status = RelayStatus::claim(database, slot_name);
    if (!status)
        return;
    worker::connect(database);

    std::optional<Relay> relay;
    std::string stream = slot_name;
    std::string failure;
    try {
        worker::unwind_on_terminate();
        StreamConfig config;
        worker::read_transaction([&] { config = StreamConfig::load(slot_name); });
        stream = config.name;
        status->update([&](pg::shared::Activity& activity) { activity.revision = config.revision; });
        relay.emplace(std::move(config), *status).run();
    } catch (...) {
        worker::finish_undisturbed();
        worker::set_deadline(longest_finish);
        failure = worker::recover();
    }

    try {
        if (relay)
            relay->finish();
    } catch (...) {
        const std::string later_failure = worker::recover();
        if (failure.empty())
            failure = later_failure;
    }
    if (!failure.empty())
        report_failure(*status, stream, failure);
    status->update([&](pg::shared::Activity& activity) { activity.ended_in_order = failure.empty(); });
}

} // namespace outbox
