#include "extension/ddl/own_sql.hpp"

#include "extension/admin/caller.hpp"
#include "pg/run_as.hpp"
#include "pg/user_context.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

List* execute(const char* call, bool is_read_only) {
    MemoryContext memory = CurrentMemoryContext;
    SPI_connect();
    SPI_execute(psprintf("SELECT outbox.%s", call), is_read_only, 0);
    MemoryContextSwitchTo(memory);
    List* values = NIL;
    for (uint64 row = 0; SPI_gettypeid(SPI_tuptable->tupdesc, 1) != VOIDOID && row < SPI_processed; ++row)
        values = lappend(values, SPI_getvalue(SPI_tuptable->vals[row], SPI_tuptable->tupdesc, 1));
    SPI_finish();
    return values;
}

// A read-only query, and the STABLE functions that it calls, use the active snapshot.
List* execute_with_latest_snapshot(const char* call) {
    CommandCounterIncrement();
    PushActiveSnapshot(GetLatestSnapshot());
    List* values = execute(call, true);
    PopActiveSnapshot();
    return values;
}

} // namespace

List* call_own(Oid owner, const char* call) {
    const pg::UserContext mark;
    return pg::run_trusted_as(owner, [&] { return execute(call, false); });
}

List* call_own_with_latest_snapshot(Oid owner, const char* call) {
    const pg::UserContext mark;
    return pg::run_trusted_as(owner, [&] { return execute_with_latest_snapshot(call); });
}

const char* oid_array(const List* oids) {
    StringInfo text = makeStringInfo();
    for (int i = 0; i < list_length(oids); ++i)
        appendStringInfo(text, i > 0 ? ",%u" : "%u", list_nth_oid(oids, i));
    return psprintf("'{%s}'", text->data);
}

} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_check_latest) {
    outbox::require_superuser(fcinfo);
    outbox::execute_with_latest_snapshot(text_to_cstring(PG_GETARG_TEXT_PP(0)));
    PG_RETURN_VOID();
}
