#include "decoder/event_checker.hpp"

#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "common/limits.hpp"
#include "pg/guard.hpp"
#include "pg/values/encoding.hpp"

extern "C" {
#include "mb/pg_wchar.h"
}

namespace outbox {
namespace {

[[noreturn]] void refuse_size(const char* part, std::size_t size, std::size_t limit) {
    throw BadEvent(std::string(part) + " of " + std::to_string(size) + " bytes is over the limit of " +
                       std::to_string(limit),
                   sqlstate::program_limit_exceeded);
}

void check_size(const char* part, std::size_t size, std::size_t limit) {
    if (size > limit) [[unlikely]]
        refuse_size(part, size, limit);
}

} // namespace

const Event& EventChecker::check(const StoredEvent& stored) {
    if (!stored.defect.empty())
        throw BadEvent(std::string(stored.defect));
    check_size("payload", stored.payload.size(), limits::payload_bytes);
    check_size("key", stored.key.value_or("").size(), limits::key_bytes);
    check_size("id", stored.id.size(), limits::key_bytes);
    check_size("header data", stored.headers.size(), limits::header_bytes);

    buffers_used_ = 0;
    pg::call([&] { convert(stored); });
    if (!stored.payload_is_checked)
        check_json(stored);
    return event_;
}

void EventChecker::check_json(const StoredEvent& stored) {
    try {
        json::validate(event_.payload);
    } catch (const BadEvent&) {
        // Without its row, the text may be what was kept of an event that could not be read.
        if (!takes_text || stored.change == nullptr || stored.change->row.values.empty())
            throw;
        event_.payload_kind = PayloadKind::text;
    }
}

void EventChecker::convert(const StoredEvent& stored) {
    event_.id = utf8(stored.id);
    event_.type = utf8(stored.type);
    event_.key = stored.key ? std::optional(utf8(*stored.key)) : std::nullopt;
    event_.payload_kind = stored.payload_kind;
    event_.payload = stored.payload_kind == PayloadKind::json ? utf8(stored.payload) : stored.payload;
    event_.op = stored.op;
    event_.time = stored.time;
    event_.source = {utf8(stored.source.database), utf8(stored.source.schema), utf8(stored.source.table),
                     stored.source.transaction_id};
    event_.position = stored.position;
    event_.change = stored.change != nullptr ? convert(*stored.change) : nullptr;
    event_.type_names_op = stored.type_names_op;
    event_.delete_lacks = stored.delete_lacks;
    event_.headers.clear();
    if (!stored.headers.empty())
        split_headers(utf8(stored.headers));
}

const RowChange* EventChecker::convert(const RowChange& stored) {
    if (GetDatabaseEncoding() == PG_UTF8)
        return &stored;
    change_ = stored;
    for (std::string_view* text : {&change_.row.values, &change_.row.exact, &change_.old_row.values,
                                   &change_.old_row.exact, &change_.origin})
        *text = utf8(*text);
    for (std::optional<std::string_view>* key : {&change_.key, &change_.other_key})
        *key = *key ? std::optional(utf8(**key)) : std::nullopt;
    return &change_;
}

void EventChecker::split_headers(std::string_view object) {
    json::Members members(object);
    while (const std::optional<json::Member> member = members.next()) {
        if (member->value == "null")
            continue;
        const bool is_string = member->value.front() == '"';
        event_.headers.push_back(
            {unquoted(member->name), is_string ? unquoted(member->value) : member->value});
    }
}

std::string_view EventChecker::utf8(std::string_view server_text) {
    return GetDatabaseEncoding() == PG_UTF8 ? server_text : pg::to_utf8(server_text, fresh_buffer());
}

std::string_view EventChecker::unquoted(std::string_view json_string) {
    if (json_string.find('\\') == std::string_view::npos)
        return json_string.substr(1, json_string.size() - 2);
    Buffer& text = fresh_buffer();
    json::write_unescaped(text, json_string);
    return text.view();
}

Buffer& EventChecker::fresh_buffer() {
    if (buffers_used_ == buffers_.size())
        buffers_.emplace_back();
    Buffer& buffer = buffers_[buffers_used_++];
    buffer.clear();
    return buffer;
}

} // namespace outbox
