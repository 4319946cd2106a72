#include "pg/values/value_writer.hpp"

#include <algorithm>
#include <array>
#include <new>

#include "common/json/json_text.hpp"
#include "common/text.hpp"
#include "pg/guard.hpp"
#include "pg/values/encoding.hpp"
#include "pg/values/number_writer.hpp"
#include "pg/values/type_output.hpp"

extern "C" {
#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "common/int.h"
#include "utils/array.h"
#include "utils/datetime.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"
}

namespace outbox::pg {
namespace {

template <typename T>
T* allocate(MemoryContext memory, std::size_t count = 1) {
    return static_cast<T*>(MemoryContextAlloc(memory, count * sizeof(T)));
}

void write_with_server(Buffer& out, Datum value, Oid type) {
    std::array<char, MAXDATELEN + 1> text{};
    const int utc = 0;
    json::write_string(out, JsonEncodeDateTime(text.data(), value, type, &utc));
}

void write_moment(Buffer& out, Datum value, Oid type) {
    constexpr int64 epoch_difference = (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY;
    const std::size_t start = out.size();
    int64 unix_microseconds = 0;
    out.append('"');
    if (pg_add_s64_overflow(DatumGetTimestamp(value), epoch_difference, &unix_microseconds) ||
        !write_date_time(out, unix_microseconds)) {
        out.truncate(start);
        write_with_server(out, value, type);
        return;
    }
    const std::size_t last = out.view().find_last_not_of('0');
    out.truncate(out.view()[last] == '.' ? last : last + 1);
    out.append(type == TIMESTAMPTZOID ? "+00:00\"" : "\"");
}

void write_quoted_uuid(Buffer& out, Datum value) {
    Uuid uuid{};
    std::memcpy(uuid.data(), DatumGetPointer(value), uuid.size());
    out.append('"');
    write_uuid(out, uuid);
    out.append('"');
}

std::string_view checked_json(Datum value) {
    constexpr std::string_view white_space = " \t\n\r";
    std::string_view text = varlena_bytes(value);
    json::check_depth(text);
    text.remove_prefix(std::min(text.find_first_not_of(white_space), text.size()));
    return text.substr(0, text.find_last_not_of(white_space) + 1);
}

// Replaces the JSON string at the end of `out` with its text.
void unquote(Buffer& out, std::size_t start) {
    const std::string_view string = out.view().substr(start);
    if (string.find('\\') == std::string_view::npos) {
        std::memmove(out.data() + start, string.data() + 1, string.size() - 2);
        out.truncate(out.size() - 2);
        return;
    }
    Buffer converted;
    Buffer text;
    json::write_unescaped(text, to_utf8(string, converted));
    out.truncate(start);
    out.append(from_utf8(text.view(), converted));
}

std::span<const RowWriter::Member> stored_columns(TupleDesc descriptor) {
    auto* members = allocate<RowWriter::Member>(CurrentMemoryContext, descriptor->natts);
    std::size_t count = 0;
    for (int i = 0; i < descriptor->natts; ++i)
        if (is_stored(TupleDescAttr(descriptor, i)))
            members[count++] = {i, NameStr(TupleDescAttr(descriptor, i)->attname)};
    return {members, count};
}

// With its quotes and colon.
std::string_view member_label(const char* name, MemoryContext memory) {
    Buffer label;
    json::write_string(label, name);
    label.append(':');
    char* kept = call([&] { return allocate<char>(memory, label.size()); });
    std::memcpy(kept, label.data(), label.size());
    return {kept, label.size()};
}

} // namespace

struct ValueWriter::Plan {
    enum class Shape : std::uint8_t { scalar, array, composite };

    Plan(Oid declared_type, MemoryContext context) : type(getBaseType(declared_type)), memory(context) {
        if (type == RECORDARRAYOID || type == ANYARRAYOID || type_is_array(type))
            shape = Shape::array;
        else if (type_is_rowtype(type))
            shape = Shape::composite;
        else
            output = TypeOutput(type, memory);
    }

    void write_other(Buffer& out, Datum value) {
        if (shape == Shape::array)
            write_array(out, DatumGetArrayTypeP(value));
        else if (shape == Shape::composite)
            write_composite(out, DatumGetHeapTupleHeader(value));
        else
            json::write_string(out, output.text(value));
    }

    void write_array(Buffer& out, ArrayType* array) {
        if (ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array)) == 0) {
            out.append("[]");
            return;
        }
        if (element_type != ARR_ELEMTYPE(array)) {
            element = ValueWriter(ARR_ELEMTYPE(array), memory);
            get_typlenbyvalalign(ARR_ELEMTYPE(array), &layout.typlen, &layout.typbyval, &layout.typalign);
            element_type = layout.element_type = ARR_ELEMTYPE(array);
        }
        ArrayIterator elements = array_create_iterator(array, 0, &layout);
        write_dimension(out, elements, {ARR_DIMS(array), static_cast<std::size_t>(ARR_NDIM(array))});
        array_free_iterator(elements);
    }

    void write_dimension(Buffer& out, ArrayIterator elements, std::span<const int> lengths) const {
        for (int i = 0; i < lengths.front(); ++i) {
            out.append(i == 0 ? '[' : ',');
            Datum value = 0;
            bool is_null = false;
            if (lengths.size() > 1)
                write_dimension(out, elements, lengths.subspan(1));
            else if (array_iterate(elements, &value, &is_null) && !is_null)
                element->write_json(out, value);
            else
                out.append("null");
        }
        out.append(']');
    }

    // ALTER TYPE does not invalidate the tables that use the type, so each value checks its row's layout.
    void write_composite(Buffer& out, HeapTupleHeader header) {
        check_stack_depth();
        const Oid row_type = HeapTupleHeaderGetTypeId(header);
        const int32 modifier = HeapTupleHeaderGetTypMod(header);
        TupleDesc descriptor = lookup_rowtype_tupdesc(row_type, modifier);
        const uint64 identifier = assign_record_type_identifier(row_type, modifier);
        if (identifier != row_identifier) {
            row = RowWriter(descriptor, memory);
            row_identifier = identifier;
        }

        HeapTupleData tuple{};
        tuple.t_len = HeapTupleHeaderGetDatumLength(header);
        tuple.t_data = header;
        auto* values = allocate<Datum>(CurrentMemoryContext, descriptor->natts);
        auto* nulls = allocate<bool>(CurrentMemoryContext, descriptor->natts);
        heap_deform_tuple(&tuple, descriptor, values, nulls);
        // Released first, because a BadEvent ends no transaction that would release it.
        ReleaseTupleDesc(descriptor);
        row->write_json(out, values, nulls);
        pfree(values);
        pfree(nulls);
    }

    Oid type;
    Shape shape = Shape::scalar;
    MemoryContext memory;
    TypeOutput output;

    Oid element_type = InvalidOid;
    std::optional<ValueWriter> element;
    ArrayMetaState layout{};

    uint64 row_identifier = 0;
    std::optional<RowWriter> row;
};

ValueWriter::ValueWriter(Oid type, MemoryContext memory)
    : plan_(new (allocate<Plan>(memory)) Plan(type, memory)) {}

void ValueWriter::write_json(Buffer& out, Datum value) const {
    switch (plan_->type) {
    case TEXTOID:
    case VARCHAROID:
    case BPCHAROID:
        return json::write_string(out, varlena_bytes(value));
    case BOOLOID:
        return out.append(DatumGetBool(value) ? "true" : "false");
    case INT2OID:
        return write_integer(out, DatumGetInt16(value));
    case INT4OID:
        return write_integer(out, DatumGetInt32(value));
    case INT8OID:
        return write_integer(out, DatumGetInt64(value));
    case FLOAT4OID:
        return write_float(out, DatumGetFloat4(value));
    case FLOAT8OID:
        return write_float(out, DatumGetFloat8(value));
    case NUMERICOID:
        return write_numeric(out, varlena_bytes(value));
    case MONEYOID:
        return write_money(out, DatumGetInt64(value));
    case UUIDOID:
        return write_quoted_uuid(out, value);
    case DATEOID:
        return write_with_server(out, value, DATEOID);
    case TIMESTAMPOID:
    case TIMESTAMPTZOID:
        return write_moment(out, value, plan_->type);
    case JSONOID:
        return out.append(checked_json(value));
    case JSONBOID:
        return write_jsonb(out, value);
    default:
        return plan_->write_other(out, value);
    }
}

void ValueWriter::write_text(Buffer& out, Datum value) const {
    if (plan_->type == TEXTOID || plan_->type == VARCHAROID || plan_->type == BPCHAROID) {
        out.append(varlena_bytes(value));
        return;
    }
    const std::size_t start = out.size();
    write_json(out, value);
    if (out.view().substr(start).starts_with('"'))
        unquote(out, start);
}

struct RowWriter::Column {
    int index;
    std::string_view label;
    ValueWriter writer;
};

RowWriter::RowWriter(TupleDesc descriptor, MemoryContext memory)
    : RowWriter(descriptor, stored_columns(descriptor), memory) {}

RowWriter::RowWriter(TupleDesc descriptor, std::span<const Member> members, MemoryContext memory)
    : columns_(allocate<Column>(memory, members.size())), count_(static_cast<int>(members.size())) {
    Column* column = columns_;
    for (const Member& member : members)
        new (column++) Column{member.index, member_label(member.name, memory),
                              ValueWriter(TupleDescAttr(descriptor, member.index)->atttypid, memory)};
}

void RowWriter::write_json(Buffer& out, const Datum* values, const bool* nulls) const {
    out.append('{');
    for (int i = 0; i < count_; ++i) {
        const Column& column = columns_[i];
        if (i > 0)
            out.append(',');
        out.append(column.label);
        if (nulls[column.index])
            out.append("null");
        else
            column.writer.write_json(out, values[column.index]);
    }
    out.append('}');
}

} // namespace outbox::pg
