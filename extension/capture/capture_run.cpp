#include "extension/capture/capture_run.hpp"

#include "extension/tables.hpp"
#include "pg/run_as.hpp"

namespace outbox {
namespace {

const Operation* plain_operation(ChangedRow change) {
    if (change.before == nullptr)
        return &insertion;
    return change.after != nullptr ? &update : &deletion;
}

} // namespace

CaptureRun::CaptureRun(const Capture& capture, Relation table) : capture_(&capture) {
    if (!capture.runs_user_code())
        return;
    // A partition may belong to someone else, such as the superuser who added it.
    owner_ = table_owner(capture.relation());
    const auto prepare = [&](std::optional<Predicate>& predicate, const char* kind) {
        if (capture.has_predicate(kind))
            predicate = Predicate(table, psprintf("%s:%s", capture.trigger_name(), kind));
    };
    pg::run_as(owner_, [&] {
        prepare(condition_, "condition");
        prepare(update_when_, "update_when");
        prepare(deleted_when_, "deleted_when");
        if (capture.has_predicate("transform"))
            transform_ = Transform(capture, table);
    });
}

bool CaptureRun::meets_condition(TupleTableSlot* row) const {
    return !condition_ || pg::run_as(owner_, [&] { return condition_->holds(row); });
}

bool CaptureRun::is_softly_deleted(TupleTableSlot* row) const {
    return deleted_when_ && pg::run_as(owner_, [&] { return deleted_when_->holds(row); });
}

// What the change means to consumers, or null if the predicates leave it out. For example, an update that
// makes deleted_when true is a delete. Call it as the table's owner.
const Operation* CaptureRun::classify(ChangedRow change) const {
    TupleTableSlot* row = change.latest();
    if (condition_ && !condition_->holds(row))
        return nullptr;
    const bool deleted = deleted_when_ && deleted_when_->holds(row);
    if (!change.is_update())
        return deleted ? nullptr : plain_operation(change);
    if (deleted_when_ && deleted_when_->holds(change.before))
        return deleted ? nullptr : &insertion;
    if (deleted)
        return &deletion;
    return !update_when_ || update_when_->holds(change.before, row) ? &update : nullptr;
}

// An update of the key is split into a delete and a create. Consumers keep rows by key, so they must learn
// that the old one is gone.
void CaptureRun::add_change(Relation table, ChangedRow change, WaitingEvents* waiting) const {
    if (change.is_update() && capture_->follows_keys() && !keeps_values(change, capture_->key_columns())) {
        add_change_of_key(table, {change.before, nullptr}, waiting);
        add_change_of_key(table, {nullptr, change.after}, waiting);
    } else {
        add_change_of_key(table, change, waiting);
    }
}

void CaptureRun::add_change_of_key(Relation table, ChangedRow change, WaitingEvents* waiting) const {
    const Operation* operation =
        OidIsValid(owner_) ? pg::run_as(owner_, [&] { return classify(change); }) : plain_operation(change);
    if (operation != nullptr && capture_->has_operation(operation->name))
        add_events(*operation, change, EventTarget(waiting));
    if (waiting != nullptr)
        waiting->note_change(*capture_, table, change,
                             operation != nullptr ? *operation : *plain_operation(change));
}

void CaptureRun::add_events(const Operation& operation, ChangedRow change, EventTarget target) const {
    if (transform_) {
        pg::run_as(owner_, [&] { transform_->apply(operation.op, change, target); });
        return;
    }
    NewEvent event{operation.op, capture_->payload(change.latest()), capture_->key(change.latest())};
    if (capture_->includes_before() && change.is_update())
        event.payload_before = capture_->payload(change.before);
    target.add(capture_->outbox(), event);
}

std::uint64_t CaptureRun::add_snapshot(TupleTableSlot* row, OutboxWriter& outbox) const {
    const ChangedRow change{nullptr, row};
    if ((condition_ || deleted_when_) && pg::run_as(owner_, [&] { return classify(change); }) == nullptr)
        return 0;
    if (transform_)
        return pg::run_as(owner_, [&] { return transform_->apply(snapshot_op, change, EventTarget()); });
    outbox.add({snapshot_op, capture_->payload(row), capture_->key(row)});
    return 1;
}

} // namespace outbox
