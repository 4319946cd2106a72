#pragma once

#include "pg/server.hpp"

#include <span>

#include "common/buffer.hpp"

extern "C" {
#include "access/tupdesc.h"
}

// Values as JSON or text in the database's encoding: what to_jsonb() gives in UTC, without user casts
// and whatever the session's settings. Everything here runs inside pg::call(), works under a historic
// snapshot, detoasts for itself, and leaves its scratch memory in the current context.
//
// A value of type json is copied as it was written, line breaks included.
namespace outbox::pg {

inline bool is_stored(const FormData_pg_attribute* column) {
    constexpr char virtual_column = 'v';
    return !column->attisdropped && column->attgenerated != virtual_column;
}

// The contents of a text, json, bytea or other variable-length value.
inline std::string_view varlena_bytes(Datum value) {
    auto* stored = reinterpret_cast<varlena*>(DatumGetPointer(value));
    if (VARATT_IS_COMPRESSED(stored) || VARATT_IS_EXTERNAL(stored))
        stored = pg_detoast_datum_packed(stored);
    return {VARDATA_ANY(stored), VARSIZE_ANY_EXHDR(stored)};
}

// Throws BadEvent past limits::nesting_depth.
void write_jsonb(Buffer& out, Datum jsonb);

// Plain data, so it may live in a memory context; it keeps what it looks up in `memory`.
class ValueWriter {
public:
    ValueWriter(Oid type, MemoryContext memory);

    void write_json(Buffer& out, Datum value) const;
    // For keys, ids and headers: the JSON, but a string without its quotes and escapes.
    void write_text(Buffer& out, Datum value) const;

private:
    struct Plan;
    Plan* plan_;
};

// Columns of a row as one JSON object. Plain data, like ValueWriter.
class RowWriter {
public:
    struct Member {
        int index; // in the descriptor
        const char* name;
    };

    // Every stored column, under its own name.
    RowWriter(TupleDesc descriptor, MemoryContext memory);
    RowWriter(TupleDesc descriptor, std::span<const Member> members, MemoryContext memory);

    void write_json(Buffer& out, const Datum* values, const bool* nulls) const;

private:
    struct Column;
    Column* columns_;
    int count_;
};

} // namespace outbox::pg
