// What the update script (control/updates/) cannot do in SQL.
#include "extension/admin/caller.hpp"
#include "pg/internals/extension_script.hpp"
#include "pg/run_as.hpp"
#include "pg/values/datum.hpp"

extern "C" {
#include "executor/spi.h"
#include "nodes/parsenodes.h"
#include "parser/parser.h"
}

// The statements of a script, each with the comments that precede it or without.
PG_OUTBOX_FUNCTION(outbox_split_script) {
    const char* script = text_to_cstring(PG_GETARG_TEXT_PP(0));
    const List* statements = raw_parser(script, RAW_PARSE_DEFAULT);
    ArrayBuildState* texts = initArrayResult(TEXTOID, CurrentMemoryContext, false);
    for (int i = 0; i < list_length(statements); ++i) {
        const auto* statement = static_cast<const RawStmt*>(list_nth(statements, i));
        std::string_view text = script + statement->stmt_location;
        if (statement->stmt_len > 0)
            text = text.substr(0, static_cast<std::size_t>(statement->stmt_len));
        accumArrayResult(texts, outbox::pg::text_datum(text), false, TEXTOID, CurrentMemoryContext);
    }
    return makeArrayResult(texts, CurrentMemoryContext);
}

PG_OUTBOX_FUNCTION(outbox_run_outside_script) {
    outbox::require_superuser(fcinfo);
    const char* statements = text_to_cstring(PG_GETARG_TEXT_PP(1));
    const outbox::pg::OutsideScript outside;
    outbox::pg::run_trusted_as(PG_GETARG_OID(0), [&] {
        SPI_connect();
        const int result = SPI_execute(statements, false, 0);
        if (result < 0)
            elog(ERROR, "could not run statement: %s", SPI_result_code_string(result));
        SPI_finish();
    });
    PG_RETURN_VOID();
}
