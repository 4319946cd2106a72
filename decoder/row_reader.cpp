#include "decoder/row_reader.hpp"

#include <algorithm>

#include "common/error.hpp"
#include "common/json_text.hpp"
#include "pg/datum.hpp"
#include "pg/time.hpp"

extern "C" {
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
}

namespace outbox {
namespace {

constexpr const char* unlogged_value =
    "an update left a large value unchanged, so the WAL lacks it: set the outbox's REPLICA IDENTITY to FULL";

bool is_text(Oid type) {
    return type == TEXTOID || type == VARCHAROID || type == BPCHAROID;
}

} // namespace

const StoredEvent& RowReader::read(const OutboxRow& row) {
    const OutboxTable& table = row.table;
    event_ = {};
    event_.op = row.change;
    event_.time = row.commit_time;
    event_.source = {table.database_name, table.schema_name, table.table_name, row.transaction_id};
    event_.position = row.position;
    event_.outbox = table.outbox;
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
        event_.time = pg::to_unix_time(DatumGetTimestampTz(values_[table.time->index]));
    read_headers(table);
    read_payload(row);
}

void RowReader::deform(const OutboxRow& row) {
    unlogged_.clear();
    if (row.tuple == nullptr) {
        nulls_.fill(true);
        throw BadEvent("a delete logged no row: set the outbox's REPLICA IDENTITY to FULL");
    }
    heap_deform_tuple(row.tuple, row.descriptor, values_.data(), nulls_.data());
    if (!row.from_wal || !HeapTupleHasExternal(row.tuple))
        return;

    for (int i = 0; i < row.descriptor->natts; ++i) {
        const FormData_pg_attribute* attribute = TupleDescAttr(row.descriptor, i);
        if (nulls_[i] || attribute->attisdropped || attribute->attlen != -1 ||
            !VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(values_[i])))
            continue;
        nulls_[i] = true;
        if (row.old_tuple != nullptr)
            values_[i] = heap_getattr(row.old_tuple, i + 1, row.descriptor, &nulls_[i]);
        if (nulls_[i])
            unlogged_.push_back(i);
    }
}

bool RowReader::has(const OutboxColumn& column) {
    if (std::find(unlogged_.begin(), unlogged_.end(), column.index) != unlogged_.end())
        throw BadEvent(unlogged_value);
    return !nulls_[column.index];
}

bool RowReader::has(const std::optional<OutboxColumn>& column) {
    return column && has(*column);
}

std::optional<std::string_view> RowReader::text(const std::optional<OutboxColumn>& column, Buffer& scratch) {
    if (!column || !has(*column))
        return std::nullopt;
    if (is_text(column->type))
        return pg::varlena_bytes(values_[column->index]);
    scratch.clear();
    column->writer.write_text(scratch, values_[column->index]);
    return scratch.view();
}

void RowReader::read_headers(const OutboxTable& table) {
    headers_.clear();
    const auto begin_member = [&] { headers_.append(headers_.empty() ? '{' : ','); };
    for (const OutboxColumn& column : table.headers) {
        if (!has(column))
            continue;
        header_.clear();
        column.writer.write_json(header_, values_[column.index]);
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
        if (!unlogged_.empty())
            throw BadEvent(unlogged_value);
        table.whole_row->write_json(payload_, values_.data(), nulls_.data());
        event_.payload_kind = PayloadKind::json;
        event_.payload = payload_.view();
        return;
    }
    if (!table.payload)
        throw BadEvent(table.defect);
    if (!has(*table.payload))
        return;

    const Oid type = table.payload->type;
    const Datum value = values_[table.payload->index];
    event_.payload_kind = type == BYTEAOID ? PayloadKind::bytes : PayloadKind::json;
    event_.payload_is_checked = !is_text(type);
    if (type == BYTEAOID || type == JSONOID || is_text(type)) {
        event_.payload = pg::varlena_bytes(value);
    } else {
        table.payload->writer.write_json(payload_, value);
        event_.payload = payload_.view();
    }
}

// For the dead letter: the payload as the server prints it, or else the row with | before each column.
// It is marked unchecked, so a redrive cannot pass off what is not the payload as one.
void RowReader::keep_unwritable_payload(const OutboxRow& row) {
    const std::optional<OutboxColumn>& payload = row.table.payload;
    payload_.clear();
    for (int i = 0; i < row.descriptor->natts; ++i) {
        const FormData_pg_attribute* attribute = TupleDescAttr(row.descriptor, i);
        if (nulls_[i] || attribute->attisdropped || (payload && payload->index != i))
            continue;
        Oid output = InvalidOid;
        bool is_varlena = false;
        getTypeOutputInfo(attribute->atttypid, &output, &is_varlena);
        if (!payload)
            payload_.append('|');
        payload_.append(OidOutputFunctionCall(output, values_[i]));
    }
    event_.payload_kind = PayloadKind::json;
    event_.payload_is_checked = false;
    event_.payload = payload_.view();
}

} // namespace outbox
