#pragma once

#include "bgworker/relay/delivery_store.hpp"
#include "bgworker/relay/relay_filter.hpp"
#include "bgworker/relay/relay_host.hpp"
#include "bgworker/relay/stream_config.hpp"
#include "bgworker/worker.hpp"
#include "engine/delivery/delivery_policy.hpp"

namespace outbox {

inline constexpr const char* held_up_by_standbys = "waiting for the standbys in synchronized_standby_slots";

// A base class of Delivery, so that these are made before the policy that refers to them, and outlast it.
struct ServerInterfaces {
    ServerInterfaces(const StreamConfig& config, RelayStatus status)
        : relay_host(status), relay_store(config) {}

    RelayHost relay_host;
    DeliveryStore relay_store;
    RelayFilter relay_filter;
};

// The engine's delivery policy, joined to the server.
class Delivery final : private ServerInterfaces, public DeliveryPolicy {
public:
    Delivery(const StreamConfig& config, RelayStatus status, std::function<void()> on_progress)
        : ServerInterfaces(config, status),
          DeliveryPolicy(config, {relay_host, relay_store, relay_filter, relay_host},
                         std::move(on_progress)) {
        status.update(
            [&](const pg::shared::Activity& activity) { resume(activity.counters, activity.behind_since); });
    }

    // The end of the last commit of dead letters.
    XLogRecPtr dead_letters_lsn() const { return relay_store.dead_letters_lsn(); }
};

} // namespace outbox
