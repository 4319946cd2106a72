#include "extension/pending_changes.hpp"

#include "pg/guard.hpp"

extern "C" {
#include "commands/trigger.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

ChangedRow rows_of(const TriggerData& change) {
    if (TRIGGER_FIRED_BY_INSERT(change.tg_event))
        return {nullptr, change.tg_trigslot};
    return {change.tg_trigslot, TRIGGER_FIRED_BY_UPDATE(change.tg_event) ? change.tg_newslot : nullptr};
}

// A parallel pg_restore may create a partitioned table's triggers while it still loads the partitions, each
// in the transaction that truncates it. Only an owner, who could disable the trigger, can pose as that.
bool is_being_restored(const TriggerData& change) {
    return change.tg_trigger->tgisclone && strcmp(application_name, "pg_restore") == 0 &&
#if PG_VERSION_NUM >= 160000
           change.tg_relation->rd_newRelfilelocatorSubid != InvalidSubTransactionId &&
#else
           change.tg_relation->rd_newRelfilenodeSubid != InvalidSubTransactionId &&
#endif
           has_privs_of_role(GetUserId(), change.tg_relation->rd_rel->relowner);
}

// What one trigger keeps for one statement. Without a capture it does nothing.
struct Statement {
    std::optional<CaptureRun> run;
    std::optional<ChangeRecorder> recorder; // for the tables of an aggregate
};

Statement* start_statement(const TriggerData& change) {
    auto* statement = new (palloc(sizeof(Statement))) Statement;
    if (is_being_restored(change))
        return statement;
    if (const Capture* capture = Capture::find(change.tg_relation, *change.tg_trigger)) {
        statement->run = CaptureRun(*capture, change.tg_relation);
        if (capture->is_aggregate())
            statement->recorder = ChangeRecorder::for_root(*statement->run, change.tg_relation);
        return statement;
    }
    statement->recorder = ChangeRecorder::for_child(change.tg_relation, *change.tg_trigger);
    if (!statement->recorder)
        ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("trigger \"%s\" on table %s belongs to no capture, so it adds no events",
                       change.tg_trigger->tgname, RelationGetRelationName(change.tg_relation)),
                errhint("A schema-only dump leaves out the configuration. Call outbox.capture() again."));
    return statement;
}

} // namespace

void warn_of_truncate(Relation table, const Trigger& trigger) {
    ereport(WARNING,
            errmsg("TRUNCATE of table %s adds no \"%s\" events", RelationGetRelationName(table),
                   trigger.tgnargs > 0 ? trigger.tgargs[0] : trigger.tgname),
            errhint("Use DELETE if consumers must learn that the rows are gone."));
}

} // namespace outbox

// Anyone may attach this, as adding a partition requires. It acts only for the triggers that capture() made.
PG_OUTBOX_FUNCTION(outbox_capture_change) {
    using namespace outbox;
    const auto* change =
        CALLED_AS_TRIGGER(fcinfo) ? reinterpret_cast<const TriggerData*>(fcinfo->context) : nullptr;
    if (change != nullptr && TRIGGER_FIRED_BY_TRUNCATE(change->tg_event)) {
        warn_of_truncate(change->tg_relation, *change->tg_trigger);
        return PointerGetDatum(nullptr);
    }
    if (change == nullptr || !TRIGGER_FIRED_AFTER(change->tg_event) ||
        !TRIGGER_FIRED_FOR_ROW(change->tg_event))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("capture_change() must be called by an AFTER ROW trigger"),
                errhint("outbox.capture() creates that trigger."));

    FmgrInfo* function = fcinfo->flinfo;
    if (function->fn_extra == nullptr) {
        MemoryContext outer = MemoryContextSwitchTo(function->fn_mcxt);
        function->fn_extra = start_statement(*change);
        MemoryContextSwitchTo(outer);
    }
    const auto& statement = *static_cast<const Statement*>(function->fn_extra);
    if (statement.recorder)
        statement.recorder->add_change(rows_of(*change));
    else if (statement.run)
        statement.run->add_change(rows_of(*change));
    return PointerGetDatum(nullptr);
}
