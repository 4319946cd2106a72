// The server copies a table's row triggers to its partitions, but not its TRUNCATE triggers. So each
// partition with a capture's row trigger gets one TRUNCATE trigger, which serves all its captures. It always
// fires, and leaves it to the row triggers whether a capture is enabled. An outbox and each of its partitions
// get one too, which spares undelivered events where no hook does.
//
// They are made without a command, so that no event trigger runs and a new partition costs a constant.
#include "extension/admin/caller.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "parser/parse_func.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

// A TRUNCATE trigger that goes with the row triggers of the same function.
struct Counterpart {
    const char* name;
    Oid function;
    bool is_for_partitions_only; // a captured table has a TRUNCATE trigger for each capture
};

Oid own_function(const char* name) {
    return LookupFuncName(list_make2(makeString(pstrdup("outbox")), makeString(pstrdup(name))), 0, nullptr,
                          false);
}

void create_trigger(Oid table, const Counterpart& wanted) {
    auto* statement = makeNode(CreateTrigStmt);
    statement->trigname = pstrdup(wanted.name);
    statement->timing = TRIGGER_TYPE_BEFORE;
    statement->events = TRIGGER_TYPE_TRUNCATE;
    CreateTriggerFiringOn(statement, nullptr, table, InvalidOid, InvalidOid, InvalidOid, wanted.function,
                          InvalidOid, nullptr, false, false, TRIGGER_FIRES_ALWAYS);
}

void update_trigger(Oid oid, const Counterpart& wanted) {
    Relation table = table_open(oid, AccessShareLock);
    ObjectAddress present{TriggerRelationId, InvalidOid, 0};
    bool is_needed = false;
    for (int i = 0; table->trigdesc != nullptr && i < table->trigdesc->numtriggers; ++i) {
        const Trigger& trigger = table->trigdesc->triggers[i];
        if (strcmp(trigger.tgname, wanted.name) == 0)
            present.objectId = trigger.tgoid;
        is_needed |= trigger.tgfoid == wanted.function && TRIGGER_FOR_ROW(trigger.tgtype) &&
                     (trigger.tgisclone || !wanted.is_for_partitions_only);
    }
    // Before PostgreSQL 16, a foreign table can have none.
    is_needed &= PG_VERSION_NUM >= 160000 || table->rd_rel->relkind != RELKIND_FOREIGN_TABLE;
    table_close(table, NoLock);

    if (is_needed && !OidIsValid(present.objectId))
        create_trigger(oid, wanted);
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
    for (const outbox::Counterpart& wanted :
         {outbox::Counterpart{"!outbox::truncate", outbox::own_function("capture_change"), true},
          outbox::Counterpart{"!outbox::keep_undelivered", outbox::own_function("keep_deleted_row"),
                              false}}) {
        for (int i = 0; i < list_length(members); ++i)
            outbox::update_trigger(list_nth_oid(members, i), wanted);
        CommandCounterIncrement();
    }
    PG_RETURN_VOID();
}
