#pragma once

#include "pg/query.hpp"

#include "engine/delivery/stream_settings.hpp"

namespace outbox {

// A stream's settings as they are stored. A relay runs with one revision of them from start to end.
struct StreamConfig : StreamSettings {
    // Inside a transaction. Throws worker::Stop if the stream is gone or should not run.
    static StreamConfig load(const std::string& slot_name);
    // Inside a transaction.
    void stop_if_outdated() const;

    std::string slot_name;
    std::uint64_t revision = 0;
};

} // namespace outbox
