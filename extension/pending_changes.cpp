#include "extension/pending_changes.hpp"

#include <algorithm>

#include "extension/change_emitter.hpp"
#include "extension/foreign_tables.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/xact.h"
#include "utils/portal.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

struct Pending;
Pending* pending = nullptr;

// It ends with the transaction.
struct Pending {
    Pending() = default;
    Pending(const Pending&) = delete;
    Pending& operator=(const Pending&) = delete;
    ~Pending() { pending = nullptr; }

    ChangeLog log;
    std::vector<ChangeSource> sources;
    Buffer record;
};

// Users' code runs here after some of the server's own steps towards a commit.
void finish_transaction(bool prepares) {
    // A transaction may turn read-only after it has written. An abort resets this by itself.
    const bool was_read_only = std::exchange(XactReadOnly, false);
    without_foreign_tables([] { emit_pending_changes(); });
    XactReadOnly = was_read_only;
    // A cursor that a function left open must not outlive its resources.
    PreCommit_Portals(prepares);
}

void before_commit(XactEvent event, void* /*argument*/) {
    if (pending == nullptr || (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE))
        return;
    pg::entry([&] { finish_transaction(event == XACT_EVENT_PRE_PREPARE); });
    pending->log.close();
}

void after_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId parent,
                          void* /*argument*/) {
    if (pending != nullptr && event == SUBXACT_EVENT_COMMIT_SUB)
        pending->log.commit_subtransaction(id, parent);
    if (pending != nullptr && event == SUBXACT_EVENT_ABORT_SUB)
        pending->log.abort_subtransaction(id);
}

// The callbacks are registered here, because the library need not be preloaded.
void start_pending() {
    static bool registered = false;
    if (!registered) {
        RegisterSubXactCallback(after_subtransaction, nullptr);
        RegisterXactCallback(before_commit, nullptr);
        registered = true;
    }
    if (pending == nullptr)
        pending = pg::make_in<Pending>(TopTransactionContext);
}

std::size_t source_number(Oid root, const char* event_type, Oid table, std::span<const int> link,
                          TupleDesc descriptor) {
    start_pending();
    ChangeSource source{root, event_type, table, {}};
    for (const int index : link)
        source.types.push_back(TupleDescAttr(descriptor, index)->atttypid);
    auto& sources = pending->sources;
    const std::size_t number = std::ranges::find(sources, source) - sources.begin();
    if (number == sources.size())
        sources.push_back(std::move(source));
    return number;
}

// A trigger on an outbox, or a function in a query, may change an aggregate in its turn.
template <typename Take>
std::uint64_t emit_in_rounds(Take take) {
    constexpr int most_rounds = 100;
    std::uint64_t events = 0;
    for (int round = 0; pending != nullptr && pending->log.has_untaken(); ++round) {
        const ChangeLog::Range range = take();
        if (range.begin == range.end)
            break;
        if (round == most_rounds)
            ereport(ERROR, errcode(ERRCODE_STATEMENT_TOO_COMPLEX),
                    errmsg("adding the events of aggregates keeps changing aggregates"),
                    errhint("Look for a trigger on an outbox, or a query, that writes to their tables."));
        CommandCounterIncrement();
        events += emit_changes(pending->log, range, pending->sources);
    }
    return events;
}

// The other aggregates wait for the commit. Their locks, held from now on, could deadlock with their writers.
void emit_changes_of(Oid root, std::string_view event_type) {
    const auto is_chosen = [&](const ChangeSource& source) {
        return source.root == root && source.event_type == event_type;
    };
    if (pending == nullptr || std::ranges::none_of(pending->sources, is_chosen))
        return;
    emit_in_rounds([&] {
        return pending->log.take_if([&](char* record) {
            return is_chosen(pending->sources[change_record::read_header(record).source]);
        });
    });
}

// A row of outbox._aggregate_children, for one table or partition.
struct ChildLink {
    Oid root = InvalidOid;
    const char* event_type = nullptr;
    Oid child = InvalidOid;
    std::span<const int> columns;
};

} // namespace

ChangeRecorder ChangeRecorder::for_root(const CaptureRun& run, Relation table) {
    const Capture& capture = run.capture();
    return {&run,
            source_number(capture.relation(), capture.event_type(), capture.relation(), capture.key_columns(),
                          RelationGetDescr(table)),
            capture.key_columns()};
}

std::optional<ChangeRecorder> ChangeRecorder::for_child(Relation table, const Trigger& trigger) {
    const ChildLink& link = cached(RelationGetRelid(table), trigger.tgname, [&] {
        ChildLink found;
        scan_configuration("_aggregate_children", [&](const ConfigurationRow& row) {
            const Oid child = DatumGetObjectId(row.required("child"));
            if (is_trigger_of(row, child, table, trigger))
                found = {DatumGetObjectId(row.required("relation")),
                         TextDatumGetCString(row.required("event_type")), child,
                         column_indexes(row.required("link_columns"), RelationGetDescr(table))};
        });
        return found;
    });
    if (!OidIsValid(link.root))
        return std::nullopt;
    return ChangeRecorder(
        nullptr, source_number(link.root, link.event_type, link.child, link.columns, RelationGetDescr(table)),
        link.columns);
}

int ChangeRecorder::presence(TupleTableSlot* row) const {
    return root_ != nullptr && !root_->is_softly_deleted(row) ? 1 : 0;
}

void ChangeRecorder::add(TupleTableSlot* row, const RootChange& change) const {
    Buffer& record = pending->record;
    record.clear();
    change_record::write_header(record,
                                {static_cast<std::uint32_t>(source_), static_cast<std::int16_t>(change.kind),
                                 static_cast<std::int16_t>(change.presence)});
    const NullableDatum* values = column_values(row, link_);
    for (std::size_t i = 0; i < link_.size(); ++i) {
        Form_pg_attribute column = TupleDescAttr(row->tts_tupleDescriptor, link_[i]);
        change_record::write_value(record, values[i], column->attbyval, column->attlen);
    }
    if (change.kind == RootChange::Kind::removal) {
        change_record::write_value(record, change.old_key, false, -1);
        change_record::write_value(record, change.old_payload, false, -1);
    }
    pending->log.append(record.view(), change.presence == 0);
}

void ChangeRecorder::add_change(ChangedRow change) const {
    if (change.is_update() && keeps_values(change, link_)) {
        add(change.after, {.presence = presence(change.after) - presence(change.before)});
        return;
    }
    if (change.before != nullptr) {
        RootChange gone{root_ != nullptr ? RootChange::Kind::removal : RootChange::Kind::write,
                        -presence(change.before)};
        if (root_ != nullptr && root_->capture().has_operation(deletion.name) &&
            root_->meets_condition(change.before)) {
            gone.old_key = root_->capture().key(change.before);
            gone.old_payload = root_->capture().payload(change.before);
        }
        add(change.before, gone);
    }
    if (change.after != nullptr)
        add(change.after, {.presence = presence(change.after)});
}

void ChangeRecorder::add_snapshot(TupleTableSlot* row) const {
    add(row, {.kind = RootChange::Kind::snapshot});
}

std::uint64_t emit_pending_changes() {
    return emit_in_rounds([] { return pending->log.take(); });
}

} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_emit_pending_changes) {
    outbox::emit_changes_of(PG_GETARG_OID(0), text_to_cstring(PG_GETARG_TEXT_PP(1)));
    PG_RETURN_VOID();
}
