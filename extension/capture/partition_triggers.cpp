// The server copies a table's row triggers to its partitions, but not its TRUNCATE triggers. So each
// partition with a capture's row trigger gets one TRUNCATE trigger, which serves all its captures. It always
// fires, and leaves it to the row triggers whether a capture is enabled.
//
// It is made without a command, so that no event trigger runs and a new partition costs a constant.
#include "extension/admin/caller.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

constexpr const char* trigger_name = "!outbox::truncate";

void create_trigger(Oid partition, Oid function) {
    auto* statement = makeNode(CreateTrigStmt);
    statement->trigname = pstrdup(trigger_name);
    statement->timing = TRIGGER_TYPE_BEFORE;
    statement->events = TRIGGER_TYPE_TRUNCATE;
    CreateTriggerFiringOn(statement, nullptr, partition, InvalidOid, InvalidOid, InvalidOid, function,
                          InvalidOid, nullptr, false, false, TRIGGER_FIRES_ALWAYS);
}

void update_trigger(Oid oid, Oid function) {
    Relation table = table_open(oid, AccessShareLock);
    ObjectAddress present{TriggerRelationId, InvalidOid, 0};
    bool is_needed = false;
    for (int i = 0; table->trigdesc != nullptr && i < table->trigdesc->numtriggers; ++i) {
        const Trigger& trigger = table->trigdesc->triggers[i];
        if (strcmp(trigger.tgname, trigger_name) == 0)
            present.objectId = trigger.tgoid;
        is_needed |= trigger.tgisclone && trigger.tgfoid == function;
    }
    // Before PostgreSQL 16, a foreign table can have none.
    is_needed &= PG_VERSION_NUM >= 160000 || table->rd_rel->relkind != RELKIND_FOREIGN_TABLE;
    table_close(table, NoLock);

    if (is_needed && !OidIsValid(present.objectId))
        create_trigger(oid, function);
    else if (!is_needed && OidIsValid(present.objectId))
        performDeletion(&present, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
}

} // namespace
} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_update_partition_triggers) {
    outbox::require_superuser(fcinfo);
    CommandCounterIncrement();
    if (get_rel_relkind(PG_GETARG_OID(0)) == '\0')
        PG_RETURN_VOID();
    const List* members = find_all_inheritors(PG_GETARG_OID(0), AccessShareLock, nullptr);
    for (int i = 0; i < list_length(members); ++i)
        outbox::update_trigger(list_nth_oid(members, i), PG_GETARG_OID(1));
    CommandCounterIncrement();
    PG_RETURN_VOID();
}
