#include "extension/capture.hpp"

#include <algorithm>

#include "extension/arrays.hpp"

extern "C" {
#include "catalog/partition.h"
#include "executor/spi.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

// Negative for a column that went while event triggers were off. Writes must go on without it.
int column_index(TupleDesc descriptor, const char* name) {
    return SPI_fnumber(descriptor, name) - 1;
}

pg::RowWriter payload_writer(const ConfigurationRow& row, TupleDesc descriptor) {
    const std::optional<Datum> listed = row.optional("columns");
    if (!listed)
        return {descriptor, CurrentMemoryContext};

    const auto columns = array_strings(*listed);
    const auto names = array_strings(row.required("payload_names"));
    auto* members =
        static_cast<pg::RowWriter::Member*>(palloc(columns.size() * sizeof(pg::RowWriter::Member)));
    std::size_t count = 0;
    for (std::size_t i = 0; i < std::min(columns.size(), names.size()); ++i)
        if (const int index = column_index(descriptor, columns[i]); index >= 0)
            members[count++] = {index, names[i]};
    return {descriptor, {members, count}, CurrentMemoryContext};
}

bool contains(std::span<const char*> names, std::string_view name) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

} // namespace

const Capture* Capture::find(Relation table, const Trigger& trigger) {
    const Oid oid = RelationGetRelid(table);
    return cached(oid, trigger.tgname, [&] {
        const List* captured = trigger.tgisclone ? get_partition_ancestors(oid) : lappend_oid(NIL, oid);
        const Capture* found = nullptr;
        scan_configuration("_captures", [&](const ConfigurationRow& row) {
            if (list_member_oid(captured, DatumGetObjectId(row.required("relation"))) &&
                namestrcmp(DatumGetName(row.required("trigger_name")), trigger.tgname) == 0)
                found = new (palloc(sizeof(Capture))) Capture(row, RelationGetDescr(table));
        });
        return found;
    });
}

Capture::Capture(const ConfigurationRow& row, TupleDesc descriptor)
    : relation_(DatumGetObjectId(row.required("relation"))),
      outbox_(DatumGetObjectId(row.required("outbox"))),
      operations_(array_strings(row.required("operations"))),
      predicates_(array_strings(row.required("predicates"))), payload_(payload_writer(row, descriptor)),
      key_(key_columns(row, descriptor)) {}

std::span<const Capture::KeyColumn> Capture::key_columns(const ConfigurationRow& row, TupleDesc descriptor) {
    const auto names = array_strings(row.required("key_columns"));
    auto* columns = static_cast<KeyColumn*>(palloc(names.size() * sizeof(KeyColumn)));
    std::size_t count = 0;
    for (const char* name : names)
        if (const int index = column_index(descriptor, name); index >= 0)
            new (&columns[count++])
                KeyColumn{index, {TupleDescAttr(descriptor, index)->atttypid, CurrentMemoryContext}};
    return {columns, count};
}

bool Capture::has_operation(std::string_view operation) const {
    return contains(operations_, operation);
}

bool Capture::has_predicate(std::string_view kind) const {
    return contains(predicates_, kind);
}

NullableDatum Capture::payload(TupleTableSlot* row) const {
    slot_getallattrs(row);
    return written([&](Buffer& out) { payload_.write_json(out, row->tts_values, row->tts_isnull); });
}

NullableDatum Capture::key(TupleTableSlot* row) const {
    slot_getallattrs(row);
    if (key_.empty() || (key_.size() == 1 && row->tts_isnull[key_[0].index]))
        return null_value;
    if (key_.size() == 1)
        return written([&](Buffer& out) { key_[0].writer.write_text(out, row->tts_values[key_[0].index]); });
    return written([&](Buffer& out) {
        for (const KeyColumn& column : key_) {
            out.append(out.empty() ? '[' : ',');
            if (row->tts_isnull[column.index])
                out.append("null");
            else
                column.writer.write_json(out, row->tts_values[column.index]);
        }
        out.append(']');
    });
}

} // namespace outbox
