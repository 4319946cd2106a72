#include "decoder/rows/row_reader.hpp"

#include <algorithm>

#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "pg/time.hpp"
#include "pg/values/datum.hpp"

extern "C" {
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

constexpr const char* unlogged_value =
    "an update left a large value unchanged, so the WAL lacks it, and the table no longer has it: "
    "set the outbox's REPLICA IDENTITY to FULL";

bool is_in_events(const OutboxTable& table, int index) {
    const auto is_it = [&](const std::optional<OutboxColumn>& column) {
        return column && column->index == index;
    };
    return table.whole_row || table.layout || is_it(table.payload) || is_it(table.id) || is_it(table.key) ||
           is_it(table.type) ||
           std::ranges::find(table.headers, index, &OutboxColumn::index) != table.headers.end();
}

bool is_text(Oid type) {
    return type == TEXTOID || type == VARCHAROID || type == BPCHAROID;
}

} // namespace

RowChange OutboxRow::context() const {
    if (wal != nullptr)
        return *wal;
    RowChange scanned;
    scanned.commit_time = commit_time;
    scanned.lsn = position.lsn;
    return scanned;
}

const StoredEvent& RowReader::read(const OutboxRow& row) {
    const OutboxTable& table = row.table;
    event_ = {};
    event_.op = row.change;
    event_.time = row.commit_time;
    event_.source = {table.database_name, table.schema_name, table.table_name, row.transaction_id};
    event_.position = row.position;
    event_.outbox = table.outbox;
    event_.leaf = table.leaf;
    event_.type_names_op = table.type_names_op;
    event_.delete_lacks = table.delete_lacks;
    defect_ = table.defect;

    try {
        pg::call([&] { read_fields(row); });
    } catch (const BadEvent& problem) {
        defect_ = problem.what();
        pg::call([&] { keep_unwritable_payload(row); });
    }

    if (event_.type.empty())
        event_.type = table.event_types[static_cast<std::size_t>(event_.op)];
    if (defect_.empty() && (event_.id.empty() || event_.type.empty()))
        defect_ = event_.id.empty() ? "the row's id is NULL or empty" : "the row's type is NULL or empty";
    if (event_.id.empty()) {
        // skip_event() and the dead letter need something to call it by.
        id_.clear();
        write_sequence(id_, row.position);
        event_.id = id_.view();
    } else if (row.change != Op::create) {
        // Under the row's id alone, whoever drops duplicates would drop this event.
        change_id_.clear();
        change_id_.append(event_.id);
        change_id_.append(':');
        write_sequence(change_id_, row.position);
        event_.id = change_id_.view();
    }
    event_.defect = defect_;
    return event_;
}

void RowReader::read_fields(const OutboxRow& row) {
    const OutboxTable& table = row.table;
    deform(row);
    if (const auto op = text(table.op, op_))
        event_.op = parse_op(*op).value_or(event_.op);
    event_.id = text(table.id, id_).value_or("");
    event_.type = text(table.type, type_).value_or("");
    event_.key = text(table.key, key_);
    if (has(table.time) && (table.time->type == TIMESTAMPTZOID || table.time->type == TIMESTAMPOID))
        event_.time = pg::to_unix_time(DatumGetTimestampTz(row_.values[table.time->index]));
    read_headers(table);
    read_payload(row);
    if (table.layout) [[unlikely]]
        describe(row);
}

void RowReader::deform(const OutboxRow& row) {
    if (row.tuple == nullptr) {
        row_.nulls.fill(true);
        throw BadEvent("a delete logged no row: set the outbox's REPLICA IDENTITY to FULL");
    }
    row_.deform(row.tuple, row.descriptor, row.from_wal, row.old_tuple);
    // Without REPLICA IDENTITY FULL, which 0.1.0 did not ask for, only the table has an unchanged large
    // value.
    if (!row_.absent.empty() && !row.table.generated) [[unlikely]] {
        std::erase_if(row_.absent, [&](int index) { return !is_in_events(row.table, index); });
        row_.fetch_absent(row.tuple, row.descriptor);
    }
}

bool RowReader::has(const OutboxColumn& column) {
    if (row_.nulls[column.index] && row_.is_absent(column.index))
        throw BadEvent(unlogged_value);
    return !row_.nulls[column.index];
}

bool RowReader::has(const std::optional<OutboxColumn>& column) {
    return column && has(*column);
}

std::optional<std::string_view> RowReader::text(const std::optional<OutboxColumn>& column, Buffer& scratch) {
    if (!column || !has(*column))
        return std::nullopt;
    if (is_text(column->type))
        return pg::varlena_bytes(row_.values[column->index]);
    scratch.clear();
    column->writer.write_text(scratch, row_.values[column->index]);
    return scratch.view();
}

void RowReader::read_headers(const OutboxTable& table) {
    headers_.clear();
    const auto begin_member = [&] { headers_.append(headers_.empty() ? '{' : ','); };
    for (const OutboxColumn& column : table.headers) {
        if (!has(column))
            continue;
        header_.clear();
        column.writer.write_json(header_, row_.values[column.index]);
        if ((column.type == JSONBOID || column.type == JSONOID) && json::is_object(header_.view())) {
            json::Members members(header_.view());
            while (const std::optional<json::Member> member = members.next()) {
                begin_member();
                headers_.append(member->name);
                headers_.append(':');
                headers_.append(member->value);
            }
        } else {
            begin_member();
            json::write_string(headers_, column.name);
            headers_.append(':');
            headers_.append(header_.view());
        }
    }
    if (!headers_.empty())
        headers_.append('}');
    event_.headers = headers_.view();
}

void RowReader::read_payload(const OutboxRow& row) {
    const OutboxTable& table = row.table;
    payload_.clear();
    if (table.whole_row) {
        if (!row_.absent.empty())
            throw BadEvent(unlogged_value);
        table.whole_row->write_json(payload_, row_.values.data(), row_.nulls.data());
        event_.payload_kind = PayloadKind::json;
        event_.payload = payload_.view();
        return;
    }
    if (!table.payload)
        throw BadEvent(table.defect);
    if (!has(*table.payload))
        return;

    const Oid type = table.payload->type;
    const Datum value = row_.values[table.payload->index];
    event_.payload_kind = type == BYTEAOID ? PayloadKind::bytes : PayloadKind::json;
    event_.payload_is_checked = !is_text(type);
    if (type == BYTEAOID || type == JSONOID || is_text(type)) {
        event_.payload = pg::varlena_bytes(value);
    } else {
        table.payload->writer.write_json(payload_, value);
        event_.payload = payload_.view();
    }
}

void RowReader::describe(const OutboxRow& row) {
    const OutboxTable& table = row.table;
    const RowLayout& layout = *table.layout;
    change_ = row.context();
    change_.shape = layout.shape;
    // A scan does not know when the row was committed. Its own time would make a replayed row look new.
    if (!row.from_wal && (layout.is_captured || row.is_replayed))
        change_.commit_time = event_.time;
    if (layout.is_captured) {
        change_.key = event_.key;
        if (has(table.payload_before))
            if (const auto before = pg::varlena_bytes(row_.values[table.payload_before->index]);
                json::is_object(before))
                change_.old_row.values = before;
        event_.change = &change_;
        return;
    }

    for (Buffer* each : {&values_, &exact_, &old_values_, &old_exact_, &row_key_})
        each->clear();
    layout.write_row(row_, values_, exact_, false);
    change_.row = {table.whole_row ? "" : values_.view(), exact_.view()};
    if (layout.write_key(row_, row_key_))
        change_.key = row_key_.view();
    if (row.change == Op::update && row.old_tuple != nullptr) {
        if (!old_row_)
            old_row_ = std::make_unique<DeformedRow>();
        old_row_->deform(row.old_tuple, row.descriptor, true, nullptr);
        layout.hide_unlogged(*old_row_);
        layout.write_row(*old_row_, old_values_, old_exact_);
        change_.old_row = {old_values_.view(), old_exact_.view()};
    }
    event_.change = &change_;
}

// For the dead letter: the payload as the server prints it, or else the row with | before each column.
// It is marked unchecked, so a redrive cannot pass off what is not the payload as one.
void RowReader::keep_unwritable_payload(const OutboxRow& row) {
    const std::optional<OutboxColumn>& payload = row.table.payload;
    payload_.clear();
    row_.print(payload_, row.descriptor, payload ? std::optional(payload->index) : std::nullopt);
    event_.payload_kind = PayloadKind::json;
    event_.payload_is_checked = false;
    event_.payload = payload_.view();
}

} // namespace outbox
