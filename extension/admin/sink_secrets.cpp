// Writes the user mapping that holds the sinks' secrets; see control/streams/sink_secrets.sql. An ALTER USER
// MAPPING statement would show them to event triggers, and to whatever records statements.
#include "extension/admin/caller.hpp"
#include "pg/guard.hpp"
#include "pg/internals/log_redaction.hpp"

extern "C" {
#include "access/reloptions.h"
#include "access/xact.h"
#include "commands/defrem.h"
}

namespace {

constexpr const char* server_name = "pg_outbox";

RoleSpec* everyone() {
    auto* role = makeNode(RoleSpec);
    role->roletype = ROLESPEC_PUBLIC;
    role->location = -1;
    return role;
}

void drop_mapping() {
    auto* statement = makeNode(DropUserMappingStmt);
    statement->user = everyone();
    statement->servername = pstrdup(server_name);
    RemoveUserMapping(statement);
    CommandCounterIncrement();
}

void create_mapping(List* options) {
    auto* statement = makeNode(CreateUserMappingStmt);
    statement->user = everyone();
    statement->servername = pstrdup(server_name);
    statement->options = options;
    CreateUserMapping(statement);
    CommandCounterIncrement();
}

} // namespace

// Takes whether there is a mapping, and the options of the next as an array of "name=value".
PG_OUTBOX_FUNCTION(outbox_replace_secrets) {
    outbox::require_superuser(fcinfo);
    if (PG_GETARG_BOOL(0))
        drop_mapping();
    if (List* options = untransformRelOptions(PG_GETARG_DATUM(1)))
        create_mapping(options);
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_hide_statement) {
    outbox::require_superuser(fcinfo);
    outbox::pg::log_redaction::hide_current_statement();
    PG_RETURN_VOID();
}
