// One chunk of a backfill.
#include "extension/admin/caller.hpp"
#include "extension/aggregate/pending_changes.hpp"
#include "extension/query_rows.hpp"
#include "pg/run_as.hpp"

#include <array>

extern "C" {
#include "access/htup_details.h"
#include "access/table.h"
#include "funcapi.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

struct Counts {
    std::uint64_t rows = 0;
    std::uint64_t events = 0;
};

template <typename Visit>
std::uint64_t for_each_table_row(Relation table, const char* query, Visit visit) {
    TupleTableSlot* row =
        MakeSingleTupleTableSlot(CreateTupleDescCopy(RelationGetDescr(table)), &TTSOpsVirtual);
    row->tts_tableOid = RelationGetRelid(table);
    std::uint64_t rows = 0;
    pg::run_as(table->rd_rel->relowner, [&] {
        PreparedQuery(query, {}, RowSecurity::spares_owner)
            .for_each_locked_row([&](TupleTableSlot* selected) {
                store_as_table_row(selected, row);
                visit(row);
                ++rows;
            });
    });
    return rows;
}

Counts emit_rows(const Capture& capture, Relation table, const char* query) {
    const CaptureRun run(capture, table);
    OutboxWriter outbox(capture.outbox());
    Counts counts;
    counts.rows = for_each_table_row(
        table, query, [&](TupleTableSlot* row) { counts.events += run.add_snapshot(row, outbox); });
    outbox.close();
    return counts;
}

Counts emit_aggregates(const Capture& capture, Relation table, const char* query) {
    emit_pending_changes();
    const CaptureRun run(capture, table);
    const ChangeRecorder recorder = ChangeRecorder::for_root(run, table);
    const std::uint64_t rows =
        for_each_table_row(table, query, [&](TupleTableSlot* row) { recorder.add_snapshot(row); });
    return {rows, emit_pending_changes()};
}

} // namespace
} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_emit_snapshot) {
    using namespace outbox;
    require_superuser(fcinfo);
    Relation table = table_open(PG_GETARG_OID(0), RowShareLock);
    const char* event_type = text_to_cstring(PG_GETARG_TEXT_PP(1));
    const char* query = text_to_cstring(PG_GETARG_TEXT_PP(2));
    const Capture* capture = Capture::named(table, event_type);
    if (capture == nullptr)
        ereport(
            ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
            errmsg("capture \"%s\" of table %s does not exist", event_type, RelationGetRelationName(table)));

    MemoryContext memory =
        AllocSetContextCreate(CurrentMemoryContext, "pg_outbox chunk", ALLOCSET_DEFAULT_SIZES);
    MemoryContext outer = MemoryContextSwitchTo(memory);
    const Counts counts = (capture->is_aggregate() ? emit_aggregates : emit_rows)(*capture, table, query);
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(memory);
    table_close(table, NoLock);

    TupleDesc result = nullptr;
    get_call_result_type(fcinfo, nullptr, &result);
    std::array<Datum, 2> values = {UInt64GetDatum(counts.rows), UInt64GetDatum(counts.events)};
    std::array<bool, 2> nulls{};
    return HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(result), values.data(), nulls.data()));
}
