#include "extension/capture/change_handler.hpp"
#include "extension/capture/truncation.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "commands/trigger.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

ChangedRow rows_of(const TriggerData& change) {
    if (TRIGGER_FIRED_BY_INSERT(change.tg_event))
        return {nullptr, change.tg_trigslot};
    return {change.tg_trigslot, TRIGGER_FIRED_BY_UPDATE(change.tg_event) ? change.tg_newslot : nullptr};
}

// What one trigger keeps for one statement.
struct Statement {
    const ChangeHandler* handler = nullptr; // null if it does nothing
    bool awaits_truncation = false;
};

Statement start_statement(Relation table, const Trigger& trigger) {
    if (is_restoring_partition(table, trigger) && has_new_relfilenode(table))
        return {};
    const ChangeHandler* handler = ChangeHandler::make(table, trigger);
    if (handler == nullptr)
        ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("trigger \"%s\" on table %s belongs to no capture, so it adds no events",
                       trigger.tgname, RelationGetRelationName(table)),
                errhint("The table was restored without its outbox. Call outbox.capture() again."));
    return {handler, awaits_truncation(table)};
}

} // namespace
} // namespace outbox

// Anyone may attach this, as adding a partition requires. It acts only for the triggers that capture() made.
PG_OUTBOX_FUNCTION(outbox_capture_change) {
    using namespace outbox;
    const auto* change =
        CALLED_AS_TRIGGER(fcinfo) ? reinterpret_cast<const TriggerData*>(fcinfo->context) : nullptr;
    if (change != nullptr && TRIGGER_FIRED_BY_TRUNCATE(change->tg_event)) {
        fire_truncate_trigger(*change);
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
        function->fn_extra = new (palloc(sizeof(Statement)))
            Statement(start_statement(change->tg_relation, *change->tg_trigger));
        MemoryContextSwitchTo(outer);
    }
    const auto& statement = *static_cast<const Statement*>(function->fn_extra);
    if (statement.handler == nullptr)
        return PointerGetDatum(nullptr);
    const ChangedRow rows = rows_of(*change);
    statement.handler->handle(change->tg_relation, rows);
    // A user's BEFORE TRUNCATE trigger wrote this row after we had read the table for its deletes. The
    // TRUNCATE is about to remove it too, so it needs a delete of its own.
    if (statement.awaits_truncation && rows.after != nullptr)
        statement.handler->handle(change->tg_relation, {rows.after, nullptr});
    return PointerGetDatum(nullptr);
}
