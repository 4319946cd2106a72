#include "bgworker/relay/delivery_store.hpp"

#include "bgworker/injection_point.hpp"
#include "bgworker/worker.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/query.hpp"
#include "pg/time.hpp"

extern "C" {
#include "access/xlog.h"
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

void insert(const std::string& slot_name, const DeadLetter& letter) {
    const StoredEvent& event = letter.event;
    const pg::Value none = std::nullopt;
    Buffer sequence;
    write_sequence(sequence, event.position);
    Buffer change;
    if (event.change != nullptr)
        write(change, *event.change);
    const std::string time = pg::call([&] { return timestamptz_to_str(pg::from_unix_time(event.time)); });
    pg::query(
        "SELECT outbox._store_dead_letter($1, $2, $3, $4, $5, $6::timestamptz, $7, $8, decode($9, 'hex'), "
        "$10::oid, $11, $12, $13::bigint, $14, $15, $16, $17::boolean, decode($18, 'hex'))",
        {slot_name, event.id, event.type, event.key, op_name(event.op), time,
         event.headers.empty() ? none : event.headers,
         event.payload_kind == PayloadKind::json ? event.payload : none,
         event.payload_kind == PayloadKind::bytes ? pg::to_hex(event.payload) : none, event.outbox,
         event.source.schema, event.source.table, event.source.transaction_id, sequence.view(), letter.cause,
         letter.detail, std::string_view(letter.is_to_forward ? "true" : "false"),
         change.empty() ? none : pg::to_hex(change.view())});
}

} // namespace

std::map<OnError, std::uint32_t> DeliveryStore::take_over() {
    std::map<OnError, std::uint32_t> ongoing;
    worker::transaction([&] {
        config_.stop_if_outdated();
        // The scheduler measured the lag while the stream had no relay. From now on the relay reports it.
        pg::query("DELETE FROM outbox._backlogs WHERE stream = outbox._stream_of($1)", {config_.slot_name});
        for (const pg::Row& row : pg::query("SELECT on_error, type_hash FROM outbox._last_bad_events "
                                            "WHERE is_ongoing AND stream = outbox._stream_of($1)",
                                            {config_.slot_name}))
            ongoing[row["on_error"].text() == "skip" ? OnError::skip : OnError::dead_letter] =
                static_cast<std::uint32_t>(row["type_hash"].number());
    });
    return ongoing;
}

void DeliveryStore::store_last_bad_event(OnError action, const std::optional<std::string>& cause,
                                         std::uint32_t type_hash, bool is_ongoing) {
    const std::string_view on_error = action == OnError::skip ? "skip" : "dead_letter";
    worker::transaction([&] {
        if (!OidIsValid(pg::find_registry()))
            return;
        if (cause)
            pg::query("SELECT outbox._note_bad_event($1, $2, $3, $4::bigint)",
                      {config_.slot_name, on_error, cause, type_hash});
        if (!is_ongoing)
            pg::query("UPDATE outbox._last_bad_events SET is_ongoing = false "
                      "WHERE stream = outbox._stream_of($1) AND on_error = $2",
                      {config_.slot_name, on_error});
    });
}

void DeliveryStore::store_dead_letters(std::span<const DeadLetter> letters) {
    worker::injection_point("dead-letters-unstored");
    worker::transaction([&] {
        for (const DeadLetter& letter : letters)
            insert(config_.slot_name, letter);
    });
    dead_letters_lsn_ = XactLastCommitEnd;
}

void DeliveryStore::withdraw_skip(const std::string& event_id) {
    worker::transaction([&] {
        if (OidIsValid(pg::find_registry()))
            pg::query("UPDATE outbox._stream_states SET skip_id = NULL, skip_reason = NULL "
                      "WHERE slot_name = $1 AND skip_id = $2",
                      {config_.slot_name, event_id});
    });
}

} // namespace outbox
