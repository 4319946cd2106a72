#include "extension/pending_changes.hpp"

#include <algorithm>

#include "extension/change_log.hpp"
#include "extension/foreign_tables.hpp"
#include "extension/root_locks.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/xact.h"
#include "utils/datum.h"
#include "utils/portal.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

// A table of an aggregate, and the types that its link had when its changes were noted.
struct Source {
    Oid root;
    std::string event_type;
    Oid table;
    std::vector<Oid> types;

    bool operator==(const Source&) const = default;
};

// A record is this, then the link's values, then a removal's old key and payload.
struct Header {
    std::uint32_t source;
    std::int16_t kind;
    std::int16_t presence;
};

struct Pending;
Pending* pending = nullptr;

// It ends with the transaction.
struct Pending {
    Pending() = default;
    Pending(const Pending&) = delete;
    Pending& operator=(const Pending&) = delete;
    ~Pending() { pending = nullptr; }

    ChangeLog log;
    std::vector<Source> sources;
    Buffer record;
};

// Users' code runs here after some of the server's own steps towards a commit.
void finish_transaction(bool prepares) {
    without_foreign_tables([] { emit_pending_changes(); });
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
    Source source{root, event_type, table, {}};
    for (const int index : link)
        source.types.push_back(TupleDescAttr(descriptor, index)->atttypid);
    auto& sources = pending->sources;
    const std::size_t number = std::ranges::find(sources, source) - sources.begin();
    if (number == sources.size())
        sources.push_back(std::move(source));
    return number;
}

void write_value(Buffer& out, NullableDatum value, bool by_value, int length) {
    // A pointer into a TOAST table could outlast that table.
    if (!value.isnull && length == -1)
        value.value = PointerGetDatum(PG_DETOAST_DATUM_PACKED(value.value));
    const Size size = datumEstimateSpace(value.value, value.isnull, by_value, length);
    char* room = out.room(size);
    datumSerialize(value.value, value.isnull, by_value, length, &room);
    out.advance(size);
}

NullableDatum read_value(char*& record) {
    NullableDatum value{};
    value.value = datumRestore(&record, &value.isnull);
    return value;
}

// Turns one range of the log into events. Plain data that lives in the current memory context.
class Emitter {
public:
    explicit Emitter(ChangeLog::Range range)
        : range_(range), memory_(CurrentMemoryContext),
          scratch_(AllocSetContextCreate(memory_, "pg_outbox change", ALLOCSET_DEFAULT_SIZES)),
          source_count_(pending->sources.size()),
          targets_(static_cast<Target*>(palloc0(source_count_ * sizeof(Target)))) {}

    std::uint64_t run() {
        // The first pass opens the tables and learns which locks it takes.
        PushActiveSnapshot(GetLatestSnapshot());
        for_each_root([](ChangedRoots&, const NullableDatum*, std::uint64_t, const RootChange&) {});
        // Meanwhile someone may have moved a changed row's parent to another root.
        do {
            PopActiveSnapshot();
            locks_.acquire_wanted();
            // Whatever the isolation level, the last event must hold what others have committed.
            PushActiveSnapshot(GetLatestSnapshot());
        } while (!gather_under_locks());

        auto* document = pg::make_in<Buffer>(memory_);
        std::uint64_t events = 0;
        for (int i = 0; i < list_length(opened_); ++i)
            events += opened_at(i).finish(*document);
        PopActiveSnapshot();
        return events;
    }

private:
    struct Target {
        bool known;
        ChangedRoots* roots;
        const AggregateTable* table; // null if it has left the aggregate
    };

    ChangedRoots& opened_at(int i) const { return *static_cast<ChangedRoots*>(list_nth(opened_, i)); }

    bool gather_under_locks() {
        for (int i = 0; i < list_length(opened_); ++i)
            opened_at(i).restart();
        for_each_root([&](ChangedRoots& roots, const NullableDatum* key, std::uint64_t at,
                          const RootChange& change) { roots.add(key, at, change); });
        return locks_.holds_wanted();
    }

    ChangedRoots* open_aggregate(std::size_t number) {
        const auto& sources = pending->sources;
        for (std::size_t other = 0; other < source_count_; ++other)
            if (targets_[other].known && sources[other].root == sources[number].root &&
                sources[other].event_type == sources[number].event_type)
                return targets_[other].roots;
        MemoryContext outer = MemoryContextSwitchTo(memory_);
        ChangedRoots* roots =
            ChangedRoots::open(sources[number].root, pstrdup(sources[number].event_type.c_str()));
        if (roots != nullptr)
            opened_ = lappend(opened_, roots);
        MemoryContextSwitchTo(outer);
        return roots;
    }

    const Target& target(std::size_t number) {
        Target& found = targets_[number];
        if (found.known)
            return found;
        ChangedRoots* roots = open_aggregate(number);
        const Source& source = pending->sources[number];
        found = {true, roots, roots != nullptr ? roots->aggregate().table(source.table) : nullptr};
        const auto type = [&](int index) { return TupleDescAttr(found.table->descriptor, index)->atttypid; };
        if (found.table != nullptr && !std::ranges::equal(source.types, found.table->link, {}, {}, type))
            ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                    errmsg("a key of aggregate \"%s\" was altered after its rows were changed",
                           source.event_type.c_str()),
                    errhint("Use two transactions."));
        return found;
    }

    template <typename Visit>
    void visit_record(char* record, std::uint64_t position, Visit visit) {
        Header header{};
        memcpy(&header, record, sizeof(header));
        record += sizeof(header);
        const Target& to = target(header.source);
        if (to.table == nullptr)
            return;
        auto* link = static_cast<NullableDatum*>(palloc(to.table->link.size() * sizeof(NullableDatum)));
        for (std::size_t i = 0; i < to.table->link.size(); ++i)
            link[i] = read_value(record);
        RootChange change{static_cast<RootChange::Kind>(header.kind), header.presence};
        if (change.kind == RootChange::Kind::removal) {
            change.old_key = read_value(record);
            change.old_payload = read_value(record);
        }
        const Aggregate::RootOfRow root = Aggregate::root_of(*to.table, link);
        // Someone may be about to commit any root for that ancestor, in an event that lacks this change.
        if (root.has_loose_ancestor)
            locks_.want_all(to.roots->outbox());
        if (root.key == nullptr)
            return;
        locks_.want(to.roots->outbox(), to.roots->hash(root.key));
        visit(*to.roots, root.key, position, change);
    }

    // Also notes the locks that they need.
    template <typename Visit>
    void for_each_root(Visit visit) {
        MemoryContextSwitchTo(scratch_);
        for (std::uint64_t position = range_.begin; position < range_.end;) {
            CHECK_FOR_INTERRUPTS();
            char* record = pending->log.read(position);
            visit_record(record, position, visit);
            MemoryContextReset(scratch_);
        }
        MemoryContextSwitchTo(memory_);
    }

    ChangeLog::Range range_;
    MemoryContext memory_;
    MemoryContext scratch_;
    std::size_t source_count_;
    Target* targets_;
    List* opened_ = NIL;
    RootLocks locks_;
};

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
        MemoryContext memory =
            AllocSetContextCreate(CurrentMemoryContext, "pg_outbox aggregates", ALLOCSET_DEFAULT_SIZES);
        MemoryContext outer = MemoryContextSwitchTo(memory);
        events += Emitter(range).run();
        MemoryContextSwitchTo(outer);
        MemoryContextDelete(memory);
    }
    return events;
}

// The other aggregates wait for the commit. Their locks, held from now on, could deadlock with their writers.
void emit_changes_of(Oid root, std::string_view event_type) {
    const auto is_chosen = [&](const Source& source) {
        return source.root == root && source.event_type == event_type;
    };
    if (pending == nullptr || std::ranges::none_of(pending->sources, is_chosen))
        return;
    emit_in_rounds([&] {
        return pending->log.take_if([&](const char* record) {
            Header header{};
            memcpy(&header, record, sizeof(header));
            return is_chosen(pending->sources[header.source]);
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
    const Header header{static_cast<std::uint32_t>(source_), static_cast<std::int16_t>(change.kind),
                        static_cast<std::int16_t>(change.presence)};
    record.append({reinterpret_cast<const char*>(&header), sizeof(header)});
    const NullableDatum* values = column_values(row, link_);
    for (std::size_t i = 0; i < link_.size(); ++i) {
        Form_pg_attribute column = TupleDescAttr(row->tts_tupleDescriptor, link_[i]);
        write_value(record, values[i], column->attbyval, column->attlen);
    }
    if (change.kind == RootChange::Kind::removal) {
        write_value(record, change.old_key, false, -1);
        write_value(record, change.old_payload, false, -1);
    }
    pending->log.append(record.view(), change.presence == 0);
}

void ChangeRecorder::add_change(RowChange change) const {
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
