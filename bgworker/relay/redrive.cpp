#include "bgworker/relay/redrive.hpp"

#include <algorithm>

#include "common/text.hpp"

namespace outbox {
namespace {

bool is_forward(const pg::Row& letter) {
    return letter["to_forward"].flag();
}

StoredEvent event_of(const pg::Row& letter) {
    StoredEvent event;
    event.id = letter["id"].text();
    event.type = letter["event_type"].text();
    event.key = letter["key"].optional();
    event.headers = letter["headers"].text();
    event.payload_kind = letter["payload"].is_null() ? PayloadKind::null : PayloadKind::json;
    event.payload_is_checked = letter["payload"].is_null();
    event.payload = letter["payload"].text();
    event.op = parse_op(letter["op"].text()).value_or(Op::create);
    event.time = std::stoll(letter["unix_microseconds"].text());
    event.source = {letter["database"].text(), letter["source_schema"].text(), letter["source_table"].text(),
                    letter["transaction_id"].number()};
    event.position = parse_sequence(letter["sequence"].text()).value_or(Position{});
    event.outbox = static_cast<Oid>(letter["outbox"].number());
    event.type_names_op = letter["type_names_op"].flag();
    event.delete_lacks = letter["delete_lacks"].text();
    return event;
}

// The debezium format would send a zero for the missing key, and so name another row.
bool is_delete_of_unknown_row(const StoredEvent& event) {
    const RowChange* change = event.change;
    return event.op == Op::remove && change != nullptr && !change->key &&
           RowShape::role_of(change->shape) == RowShape::Role::cdc &&
           std::ranges::any_of(RowShape::parse(change->shape).key, &ColumnShape::is_required);
}

} // namespace

void Redrive::run() {
    for (;;) {
        delivery_.has_dead_letters_to_forward = true;
        letters_ = config_.take_work("SELECT * FROM outbox._next_dead_letters($1)", {config_.slot_name});
        if (letters_.empty())
            break;

        for (const pg::Row& letter : letters_)
            send(letter, false);
        await_answers();
        // What was too large or malformed for its own topic usually is for any other too.
        std::vector<const pg::Row*> refused;
        std::erase_if(sent_,
                      [&](const Sent& sent) { return sent.is_refused && refused.emplace_back(sent.letter); });
        for (const pg::Row* letter : refused)
            send(*letter, true);
        await_answers();
        for (Sent& sent : sent_)
            sent.is_refused = false;
        save_progress();
    }
    delivery_.has_dead_letters_to_forward = false;
}

void Redrive::send(const pg::Row& letter, bool as_notice) {
    StoredEvent event = event_of(letter);
    const std::string bytes = parse_hex(letter["payload_bytes"].text()).value();
    const std::string change_bytes = parse_hex(letter["change"].text()).value();
    RowChange change;
    if (!as_notice && !change_bytes.empty()) {
        fields::Reader in(change_bytes);
        read(in, change);
        if (letter["is_edited"].flag() && change.row.values.empty())
            change.row.exact = {};
        event.change = &change;
        if (!is_forward(letter) && !letter["is_edited"].flag() && is_delete_of_unknown_row(event))
            event.defect =
                "the WAL lacked the key of the deleted row: redrive it with a payload that has the key";
    }
    if (as_notice) {
        event.payload_kind = PayloadKind::json;
        event.payload = letter["notice"].text();
        event.headers = letter["notice_headers"].text();
    } else if (!letter["payload_bytes"].is_null()) {
        event.payload_kind = PayloadKind::bytes;
        event.payload = bytes;
    }
    const std::uint64_t number =
        delivery_.push(event, {is_forward(letter) ? Origin::forward : Origin::redrive}).value();
    sent_.push_back({&letter, number, delivery_.take_refusal(number)});
}

void Redrive::await_answers() {
    delivery_.await([&] {
        return std::all_of(sent_.begin(), sent_.end(),
                           [&](const Sent& sent) { return delivery_.is_answered(sent.number); });
    });
    for (Sent& sent : sent_)
        sent.is_refused |= delivery_.take_refusal(sent.number);
}

// A letter that was rejected again has been stored anew by now, which withdrew its request.
void Redrive::save_progress() {
    worker::transaction([&] {
        for (Sent& sent : sent_) {
            const pg::Row& letter = *sent.letter;
            sent.is_refused |= delivery_.take_refusal(sent.number);
            if (sent.is_refused || !delivery_.is_answered(sent.number))
                continue;
            if (is_forward(letter))
                pg::query("UPDATE outbox._dead_letters SET to_forward = false WHERE number = $1::bigint",
                          {letter["number"]});
            else
                pg::query("DELETE FROM outbox._dead_letters WHERE number = $1::bigint AND redrive_request = "
                          "$2::bigint",
                          {letter["number"], letter["redrive_request"]});
        }
    });
    sent_.clear();
}

} // namespace outbox
