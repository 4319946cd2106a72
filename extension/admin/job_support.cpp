// What the SQL of publishers and backfills needs of the server.
#include "extension/admin/caller.hpp"

#include <algorithm>

#include "common/text.hpp"
#include "extension/emit/outbox_table.hpp"
#include "extension/stored_query.hpp"
#include "extension/tables.hpp"
#include "pg/run_as.hpp"
#include "pg/values/value_writer.hpp"

extern "C" {
#include "executor/spi.h"
#include "executor/tstoreReceiver.h"
#include "funcapi.h"
#include "utils/uuid.h"
}

using namespace outbox;

namespace {

// Makes the query's rows the result of a function that returns SETOF record.
void return_rows(FunctionCallInfo fcinfo, Oid role, int security_flags, const char* time_zone, Datum query) {
    require_superuser(fcinfo);
    GetUserNameFromId(role, false); // fails for a role that is gone

    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    const auto* result = reinterpret_cast<ReturnSetInfo*>(fcinfo->resultinfo);
    SPIExecuteOptions options{};
    options.must_return_tuples = true;
    options.dest = CreateDestReceiver(DestTuplestore);
    // The receiver either detoasts or checks the columns. As with RETURN QUERY, the caller's snapshot keeps
    // toasted values readable.
    SetTuplestoreDestReceiverParams(options.dest, result->setResult, CurrentMemoryContext, false,
                                    result->setDesc, "query does not return the expected columns");
    pg::run_as(role, [&] {
        Oid user = InvalidOid;
        int security_context = 0;
        GetUserIdAndSecContext(&user, &security_context);
        SetUserIdAndSecContext(user, security_context | security_flags);
        pin_output_settings();
        pg::override_setting("TimeZone", time_zone);
        SPI_connect();
        const int outcome = SPI_execute_extended(TextDatumGetCString(query), &options);
        if (outcome < 0)
            elog(ERROR, "could not run query: %s", SPI_result_code_string(outcome));
        SPI_finish();
    });
}

} // namespace

PG_OUTBOX_FUNCTION(outbox_rows_as) {
    return_rows(fcinfo, PG_GETARG_OID(0), 0, TextDatumGetCString(PG_GETARG_DATUM(1)), PG_GETARG_DATUM(2));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_rows_as_owner) {
    return_rows(fcinfo, table_owner(PG_GETARG_OID(0)), SECURITY_NOFORCE_RLS, "UTC", PG_GETARG_DATUM(1));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_key_text) {
    FmgrInfo* function = fcinfo->flinfo;
    if (function->fn_extra == nullptr)
        function->fn_extra = new (MemoryContextAlloc(function->fn_mcxt, sizeof(pg::ValueWriter)))
            pg::ValueWriter(get_fn_expr_argtype(function, 0), function->fn_mcxt);
    const auto* writer = static_cast<const pg::ValueWriter*>(function->fn_extra);
    return written([&](outbox::Buffer& out) { writer->write_text(out, PG_GETARG_DATUM(0)); }).value;
}

PG_OUTBOX_FUNCTION(outbox_uuid_v5) {
    Uuid name_space;
    std::copy_n(PG_GETARG_UUID_P(0)->data, name_space.size(), name_space.begin());
    const Uuid id = uuid_v5(name_space, pg::varlena_bytes(PG_GETARG_DATUM(1)));
    PG_RETURN_POINTER(memcpy(palloc(id.size()), id.data(), id.size()));
}
