#pragma once

#include "decoder/outbox_table.hpp"
#include "engine/stored_event.hpp"
#include "pg/boundary.hpp"

extern "C" {
#include "replication/output_plugin.h"
}

namespace outbox {

// Where the output plugin puts events: a client of the slot, or a relay. It is called under a
// historic snapshot, where nothing may be written.
class EventConsumer {
public:
    virtual ~EventConsumer() = default;

    // Told of every change to an outbox, published or not. Says whether the table's events are wanted.
    virtual bool note_change(const OutboxTable& table, pg::FullXid transaction) = 0;
    // Whether the events of every outbox must come with their `change`.
    virtual bool needs_rows() const { return false; }
    virtual bool wants(Position position) const = 0;
    virtual void consume(const StoredEvent& event) = 0;

    // Asked at each waypoint. If so, write() is called outside any transaction, and may run its own.
    virtual bool has_writes() const { return false; }
    virtual void write() {}
};

// A logical message that a relay puts among a transaction's changes. No table is open while the server
// hands one to the plugin, so decoding can be left there for a while.
struct Waypoint {
    std::uint64_t skipped_ordinals = 0; // of the events since the last change that the plugin has seen
};

// Every decoding context that this process creates from now on feeds `consumer`.
void decode_into(EventConsumer& consumer);

// The body of _PG_output_plugin_init.
void set_plugin_callbacks(OutputPluginCallbacks& callbacks);

} // namespace outbox
