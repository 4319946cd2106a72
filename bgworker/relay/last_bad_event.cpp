#include "bgworker/relay/last_bad_event.hpp"

#include "pg/catalog/registry.hpp"
#include "pg/query.hpp"

extern "C" {
#include "common/hashfn.h"
}

namespace outbox {

std::uint32_t hash_of_type(std::string_view event_type) {
    return hash_bytes(reinterpret_cast<const unsigned char*>(event_type.data()),
                      static_cast<int>(event_type.size()));
}

void LastBadEvent::load() {
    for (const pg::Row& row : pg::query("SELECT type_hash FROM outbox._last_bad_events WHERE is_ongoing "
                                        "AND stream = outbox._stream_of($1) AND on_error = $2",
                                        {slot_name_, on_error_})) {
        type_hash_ = static_cast<std::uint32_t>(row.first().number());
        is_ongoing_ = true;
    }
}

void LastBadEvent::note(std::uint64_t number, std::uint32_t type_hash, std::string_view cause) {
    number_ = number;
    type_hash_ = type_hash;
    unstored_cause_ = cause;
    is_ongoing_ = true;
    has_changed_ = true;
}

void LastBadEvent::store() {
    if (!has_changed_)
        return;
    worker::transaction([&] {
        if (!OidIsValid(pg::find_registry()))
            return;
        if (unstored_cause_)
            pg::query("SELECT outbox._note_bad_event($1, $2, $3, $4::bigint)",
                      {slot_name_, on_error_, unstored_cause_, type_hash_});
        if (!is_ongoing_)
            pg::query("UPDATE outbox._last_bad_events SET is_ongoing = false "
                      "WHERE stream = outbox._stream_of($1) AND on_error = $2",
                      {slot_name_, on_error_});
    });
    unstored_cause_.reset();
    has_changed_ = false;
    next_store_ = worker::Clock::now() + std::chrono::seconds(1);
}

} // namespace outbox
