#include "extension/capture.hpp"

#include "extension/predicate.hpp"
#include "extension/tables.hpp"
#include "pg/run_as.hpp"

extern "C" {
#include "access/table.h"
#include "commands/trigger.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

struct Operation {
    const char* name; // in a capture's operations
    const char* op;   // of its events
};

constexpr Operation insertion = {"insert", "create"};
constexpr Operation update = {"update", "update"};
constexpr Operation deletion = {"delete", "delete"};

const Operation* plain_operation(const TriggerData& change) {
    if (TRIGGER_FIRED_BY_UPDATE(change.tg_event))
        return &update;
    return TRIGGER_FIRED_BY_INSERT(change.tg_event) ? &insertion : &deletion;
}

// The new row, or the old one of a delete.
TupleTableSlot* latest_row(const TriggerData& change) {
    return TRIGGER_FIRED_BY_UPDATE(change.tg_event) ? change.tg_newslot : change.tg_trigslot;
}

// Decides which event a change is, if any. Like any expression's state it lasts one statement.
class Classifier {
public:
    Classifier(const Capture& capture, const TriggerData& change, MemoryContext memory) {
        const auto prepare = [&](std::optional<Predicate>& predicate, const char* kind) {
            if (!capture.has_predicate(kind))
                return;
            // A partition may belong to someone else, such as the superuser who added it.
            owner_ = table_owner(capture.relation());
            MemoryContext outer = MemoryContextSwitchTo(memory);
            const char* holder = psprintf("%s:%s", change.tg_trigger->tgname, kind);
            predicate = pg::run_as(owner_, [&] { return Predicate(change.tg_relation, holder); });
            MemoryContextSwitchTo(outer);
        };
        prepare(condition_, "condition");
        prepare(update_when_, "update_when");
        prepare(deleted_when_, "deleted_when");
    }

    const Operation* classify(const TriggerData& change) const {
        if (!OidIsValid(owner_))
            return plain_operation(change);
        return pg::run_as(owner_, [&] { return apply_predicates(change); });
    }

private:
    const Operation* apply_predicates(const TriggerData& change) const {
        TupleTableSlot* row = latest_row(change);
        if (condition_ && !condition_->holds(row))
            return nullptr;
        const bool deleted = deleted_when_ && deleted_when_->holds(row);
        if (!TRIGGER_FIRED_BY_UPDATE(change.tg_event))
            return deleted ? nullptr : plain_operation(change);
        if (deleted_when_ && deleted_when_->holds(change.tg_trigslot))
            return deleted ? nullptr : &insertion;
        if (deleted)
            return &deletion;
        return !update_when_ || update_when_->holds(change.tg_trigslot, row) ? &update : nullptr;
    }

    Oid owner_ = InvalidOid;
    std::optional<Predicate> condition_;
    std::optional<Predicate> update_when_;
    std::optional<Predicate> deleted_when_;
};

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
    const Capture* capture = nullptr;
    std::optional<Classifier> classifier;
};

Statement* start_statement(const TriggerData& change, MemoryContext memory) {
    auto* statement = new (MemoryContextAlloc(memory, sizeof(Statement))) Statement;
    if (is_being_restored(change))
        return statement;
    statement->capture = Capture::find(change.tg_relation, *change.tg_trigger);
    if (statement->capture != nullptr)
        statement->classifier = Classifier(*statement->capture, change, memory);
    else
        ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("trigger \"%s\" on table %s belongs to no capture, so it adds no events",
                       change.tg_trigger->tgname, RelationGetRelationName(change.tg_relation)),
                errhint("A schema-only dump leaves out the configuration. Call outbox.capture() again."));
    return statement;
}

void capture_row(const TriggerData& change, const Statement& statement) {
    const Capture& capture = *statement.capture;
    const Operation* operation = statement.classifier->classify(change);
    if (operation == nullptr || !capture.has_operation(operation->name))
        return;
    TupleTableSlot* row = latest_row(change);
    const NewEvent event{operation->op, capture.payload(row), capture.key(row)};
    Relation outbox = table_open(capture.outbox(), RowExclusiveLock);
    add_event(outbox, event, outbox->rd_rel->relowner);
    table_close(outbox, NoLock);
}

void warn_of_truncate(const TriggerData& change) {
    const Trigger& trigger = *change.tg_trigger;
    ereport(WARNING,
            errmsg("TRUNCATE of table %s adds no \"%s\" events", RelationGetRelationName(change.tg_relation),
                   trigger.tgnargs > 0 ? trigger.tgargs[0] : trigger.tgname),
            errhint("Use DELETE if consumers must learn that the rows are gone."));
}

} // namespace
} // namespace outbox

// Anyone may attach this, as adding a partition requires. It acts only for the triggers that capture() made.
PG_OUTBOX_FUNCTION(outbox_capture_change) {
    using namespace outbox;
    const auto* change =
        CALLED_AS_TRIGGER(fcinfo) ? reinterpret_cast<const TriggerData*>(fcinfo->context) : nullptr;
    if (change != nullptr && TRIGGER_FIRED_BY_TRUNCATE(change->tg_event)) {
        warn_of_truncate(*change);
        return PointerGetDatum(nullptr);
    }
    if (change == nullptr || !TRIGGER_FIRED_AFTER(change->tg_event) ||
        !TRIGGER_FIRED_FOR_ROW(change->tg_event))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("capture_change() must be called by an AFTER ROW trigger"),
                errhint("outbox.capture() creates that trigger."));

    FmgrInfo* function = fcinfo->flinfo;
    if (function->fn_extra == nullptr)
        function->fn_extra = start_statement(*change, function->fn_mcxt);
    const auto& statement = *static_cast<const Statement*>(function->fn_extra);
    if (statement.capture != nullptr)
        capture_row(*change, statement);
    return PointerGetDatum(nullptr);
}
