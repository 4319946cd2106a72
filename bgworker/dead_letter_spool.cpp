#include "bgworker/dead_letter_spool.hpp"

#include "bgworker/worker.hpp"
#include "common/limits.hpp"
#include "pg/query.hpp"
#include "pg/time.hpp"

extern "C" {
#include "utils/timestamp.h"
#include "utils/wait_event.h"
}

namespace outbox {
namespace {

using Length = std::uint32_t;

constexpr std::uint64_t letters_per_transaction = 500;
constexpr off_t bytes_per_transaction = 8 * limits::mebibyte;

DeadLetter parse(std::string_view record, RowChange& change) {
    fields::Reader in(record);
    DeadLetter letter;
    letter.cause = in.text();
    letter.detail = in.text();
    letter.is_to_forward = in.flag();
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
    fields::put(record, Length{0});
    fields::put(record, letter.cause);
    fields::put(record, letter.detail);
    fields::put(record, static_cast<std::uint8_t>(letter.is_to_forward));
    write(record, letter.event);
    const auto length = static_cast<Length>(record.size() - sizeof(Length));
    std::memcpy(record.data(), &length, sizeof length);

    const int size = static_cast<int>(record.size());
    pg::call([&] {
        if (file_ < 0)
            file_ = OpenTemporaryFile(true);
        if (FileWrite(file_, record.data(), size, size_, WAIT_EVENT_BUFFILE_WRITE) != size)
            ereport(ERROR, errcode_for_file_access(),
                    errmsg("could not write to file \"%s\": %m", FilePathName(file_)));
    });
    size_ += size;
}

DeadLetterSpool::Stored DeadLetterSpool::store() {
    Stored stored;
    off_t offset = 0;
    worker::transaction([&] {
        stored = {};
        offset = stored_to_;
        while (offset < size_ && stored.count < letters_per_transaction &&
               offset - stored_to_ < bytes_per_transaction) {
            const auto length = fields::Reader(read(offset, sizeof(Length))).integer<Length>();
            const std::string record = read(offset + static_cast<off_t>(sizeof length), length);
            RowChange change;
            const DeadLetter letter = parse(record, change);
            insert(slot_name_, letter);
            offset += static_cast<off_t>(sizeof length + length);
            ++stored.count;
            stored.any_to_forward |= letter.is_to_forward;
            stored.last_cause = letter.cause;
        }
    });
    stored_to_ = offset;
    if (is_empty()) {
        size_ = stored_to_ = 0;
        pg::call([&] { FileClose(std::exchange(file_, -1)); });
    }
    return stored;
}

std::string DeadLetterSpool::read(off_t offset, std::size_t size) const {
    std::string bytes(size, '\0');
    pg::call([&] {
        const int wanted = static_cast<int>(size);
        if (FileRead(file_, bytes.data(), wanted, offset, WAIT_EVENT_BUFFILE_READ) != wanted)
            ereport(ERROR, errcode_for_file_access(),
                    errmsg("could not read file \"%s\": %m", FilePathName(file_)));
    });
    return bytes;
}

} // namespace outbox
