#pragma once

#include "pg/server.hpp"

#include "common/buffer.hpp"

extern "C" {
#include "access/tupdesc.h"
}

// Values as JSON or text in the database's encoding: what to_jsonb() gives in UTC, without user casts
// and whatever the session's settings. Everything here runs inside pg::call(), works under a historic
// snapshot, detoasts for itself, and leaves its scratch memory in the current context.
namespace outbox::pg {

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

// Every column of a row as one JSON object. Plain data, like ValueWriter.
class RowWriter {
public:
    RowWriter(TupleDesc descriptor, MemoryContext memory);

    void write_json(Buffer& out, const Datum* values, const bool* nulls) const;

private:
    struct Column;
    Column* columns_;
    int count_;
};

} // namespace outbox::pg
