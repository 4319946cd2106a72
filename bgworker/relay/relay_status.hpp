#pragma once

#include "pg/shared_state.hpp"

namespace outbox {

// A relay's hold on its stream's entry in shared memory, until the process exits.
class RelayStatus {
public:
    // Nothing if the stream has a relay already, is gone, or its database is suspended.
    static std::optional<RelayStatus> claim(Oid database, std::string_view slot_name);

    template <typename Change>
    void update(Change change) const {
        const pg::shared::Locked locked;
        change(stream_->activity);
    }

    // The next commit in this database sets our latch.
    void wake_on_commit() const { stream_->sleeping_relay = MyLatch; }
    XLogRecPtr unflushed_commit() const { return stream_->unflushed_commit; }

private:
    explicit RelayStatus(pg::shared::Stream& stream) : stream_(&stream) {}

    pg::shared::Stream* stream_;
};

} // namespace outbox
