#include "bgworker/relay/dead_letter_spool.hpp"

#include "bgworker/injection_point.hpp"
#include "bgworker/worker.hpp"
#include "common/limits.hpp"
#include "pg/query.hpp"
#include "pg/time.hpp"

extern "C" {
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

constexpr std::size_t letters_per_transaction = 500;
constexpr std::size_t bytes_per_transaction = 8 * limits::mebibyte;
constexpr std::size_t most_letters = 10'000;
constexpr std::size_t most_bytes = 32 * limits::mebibyte;

DeadLetter parse(std::string_view record, RowChange& change) {
    fields::Reader in(record);
    DeadLetter letter;
    letter.cause = in.text();
    letter.detail = in.text();
    letter.is_to_forward = in.flag();
    letter.is_new = in.flag();
    read(in, letter.event, change);
    return letter;
}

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

void DeadLetterSpool::add(const DeadLetter& letter) {
    Buffer record;
    fields::put(record, letter.cause);
    fields::put(record, letter.detail);
    fields::put(record, static_cast<std::uint8_t>(letter.is_to_forward));
    fields::put(record, static_cast<std::uint8_t>(letter.is_new));
    write(record, letter.event);
    bytes_ += records_.emplace_back(record.view()).size();
}

bool DeadLetterSpool::has_batch() const {
    return records_.size() >= letters_per_transaction || bytes_ >= bytes_per_transaction;
}

bool DeadLetterSpool::is_full() const {
    return records_.size() >= most_letters || bytes_ >= most_bytes;
}

DeadLetterSpool::Stored DeadLetterSpool::store() {
    worker::injection_point("dead-letters-unstored");
    Stored stored;
    std::size_t bytes = 0;
    worker::transaction([&] {
        stored = {};
        bytes = 0;
        while (stored.count < std::min(records_.size(), letters_per_transaction) &&
               bytes < bytes_per_transaction) {
            const std::string& record = records_[stored.count++];
            RowChange change;
            const DeadLetter letter = parse(record, change);
            insert(slot_name_, letter);
            bytes += record.size();
            stored.new_letters += letter.is_new ? 1 : 0;
            stored.any_to_forward |= letter.is_to_forward;
            stored.last_cause = letter.cause;
        }
    });
    records_.erase(records_.begin(), records_.begin() + static_cast<std::ptrdiff_t>(stored.count));
    bytes_ -= bytes;
    return stored;
}

} // namespace outbox
