#include "extension/capture/truncation.hpp"

#include <algorithm>
#include <vector>

#include "common/json/json_text.hpp"
#include "extension/capture/change_handler.hpp"
#include "extension/hooks.hpp"
#include "pg/catalog/extension_version.hpp"
#include "pg/catalog/partitions.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/guard.hpp"
#include "pg/values/datum.hpp"

extern "C" {
#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/catalog.h"
#include "catalog/heap.h"
#include "catalog/namespace.h"
#include "catalog/pg_trigger.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/jsonb.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

constexpr std::uint64_t most_rows = 1'000'000;
constexpr std::string_view trigger_suffix = ":truncate";

ProcessUtility_hook_type next_hook = nullptr;

struct Command;
std::vector<Command*> commands;

// A TRUNCATE that is running. The hook knows all its tables from the start. Where no hook runs, they become
// known as their triggers fire.
struct Command {
    List* tables = NIL;
    // Those of them that a trigger has dealt with before the one that fires now.
    List* earlier_tables = NIL;
    // The tables whose rows consumers have been told to forget, and the relfilenode that each had then.
    // InvalidOid stands for one that is emptied in place.
    List* announced = NIL;
    List* relfilenodes = NIL;
    MemoryContext trigger_memory; // null for the hook's
    SubTransactionId subtransaction = GetCurrentSubTransactionId();

    explicit Command(MemoryContext memory = nullptr) : trigger_memory(memory) { commands.push_back(this); }
    Command(const Command&) = delete;
    Command& operator=(const Command&) = delete;
    ~Command() { std::erase(commands, this); }

    // After an error that was caught, its memory may last until the transaction ends.
    bool is_running() const { return SubTransactionIsActive(subtransaction); }
};

// The server calls all BEFORE triggers of one TRUNCATE in one memory context, and deletes that when the
// command ends. Nothing else tells two commands apart when the second empties a table in place.
Command& command_of_trigger() {
    for (Command* command : commands)
        if (command->trigger_memory == CurrentMemoryContext)
            return *command;
    return *pg::make_in<Command>(CurrentMemoryContext, CurrentMemoryContext);
}

SubTransactionId new_relfilenode_subtransaction(Relation table) {
#if PG_VERSION_NUM >= 160000
    return table->rd_newRelfilelocatorSubid;
#else
    return table->rd_newRelfilenodeSubid;
#endif
}

// The server then keeps the file, and nothing tells whether it has been emptied yet.
bool is_emptied_in_place(Relation table) {
    return table->rd_createSubid == GetCurrentSubTransactionId() ||
           new_relfilenode_subtransaction(table) == GetCurrentSubTransactionId();
}

// Null if the table has no row trigger of that name, or it would not fire in this session.
const Trigger* enabled_trigger(Relation table, std::string_view name) {
    const char fires = SessionReplicationRole == SESSION_REPLICATION_ROLE_REPLICA ? TRIGGER_FIRES_ON_REPLICA
                                                                                  : TRIGGER_FIRES_ON_ORIGIN;
    // Any lock that is taken later may have the table's own copy rebuilt.
    const TriggerDesc* triggers = CopyTriggerDesc(table->trigdesc);
    for (int i = 0; triggers != nullptr && i < triggers->numtriggers; ++i) {
        const Trigger& trigger = triggers->triggers[i];
        if (name == trigger.tgname &&
            (trigger.tgenabled == fires || trigger.tgenabled == TRIGGER_FIRES_ALWAYS))
            return is_restoring_partition(table, trigger) ? nullptr : &trigger;
    }
    return nullptr;
}

// All that TRUNCATE removes, whatever the isolation level and row security. Stops when `visit` returns false.
template <typename Visit>
void for_each_row(Relation table, Visit visit) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    TupleTableSlot* row = table_slot_create(table, nullptr);
    TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
    MemoryContext scratch =
        AllocSetContextCreate(CurrentMemoryContext, "pg_outbox row", ALLOCSET_DEFAULT_SIZES);
    for (bool more = true; more && table_scan_getnextslot(scan, ForwardScanDirection, row);) {
        CHECK_FOR_INTERRUPTS();
        MemoryContext outer = MemoryContextSwitchTo(scratch);
        more = visit(row);
        MemoryContextSwitchTo(outer);
        MemoryContextReset(scratch);
    }
    MemoryContextDelete(scratch);
    table_endscan(scan);
    ExecDropSingleTupleTableSlot(row);
    UnregisterSnapshot(snapshot);
}

// One table with its partitions, for the capture or aggregate that a row trigger belongs to. Plain data.
class Truncation {
public:
    Truncation(Relation table, const Trigger& trigger, Command& command)
        : table_(table), trigger_name_(trigger.tgname), command_(command) {
        if (const Capture* capture = Capture::find(table, trigger)) {
            root_ = capture->relation();
            event_type_ = capture->event_type();
        } else {
            const ChildLink& link = child_link(table, trigger);
            root_ = link.root;
            event_type_ = link.event_type;
            is_child_ = true;
        }
        if (OidIsValid(root_))
            scan_configuration("_captures", [&](const ConfigurationRow& row) {
                if (row.is_about(root_, event_type_))
                    read_setting(row);
            });
    }

    void announce(bool rows_are_gone) const {
        if (setting_.empty() || (is_child_ && list_member_oid(command_.tables, root_)))
            return;
        if (setting_ == "ignore")
            warn();
        else if (setting_ == "event" && !is_child_)
            add_truncate_event();
        else if (rows_are_gone)
            refuse_late();
        else
            delete_rows();
    }

private:
    void read_setting(const ConfigurationRow& row) {
        is_aggregate_ = DatumGetBool(row.required("aggregate"));
        constexpr std::string_view name = "on_truncate";
        const JsonbValue* given = getKeyJsonValueFromContainer(
            &DatumGetJsonbP(row.required("arguments"))->root, name.data(), name.size(), nullptr);
        bool sends_deletes = is_aggregate_;
        pg::for_each_element(row.required("operations"), [&](Datum operation) {
            sends_deletes |= pg::varlena_bytes(operation) == deletion.name;
        });
        if (given != nullptr && given->type == jbvString)
            setting_ = pnstrdup(given->val.string.val, given->val.string.len);
        else // Until the extension is updated, nobody can choose.
            setting_ = sends_deletes && pg::extension_is_current() ? "delete" : "ignore";
    }

    const char* alter_call(const char* setting) const {
        const char* root = DatumGetCString(DirectFunctionCall1(regclassout, ObjectIdGetDatum(root_)));
        return psprintf("SELECT outbox.alter_%s(%s, %s, on_truncate => '%s');",
                        is_aggregate_ ? "aggregate" : "capture", quote_literal_cstr(root),
                        quote_literal_cstr(event_type_), setting);
    }

    void warn() const {
        if (enabled_trigger(table_, trigger_name_) != nullptr)
            ereport(WARNING,
                    errmsg("TRUNCATE of table %s adds no \"%s\" events", RelationGetRelationName(table_),
                           event_type_),
                    errhint("Set on_truncate if consumers must learn that the rows are gone."));
    }

    // 0.1.0 made AFTER triggers, and its dumps still do.
    void refuse_late() const {
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("the rows of table %s were gone before \"%s\" events could be made of them",
                       RelationGetRelationName(table_), event_type_),
                errhint("Try again, or replace its trigger: %s", alter_call("delete")));
    }

    [[noreturn]] void refuse_rows(const char* reason) const {
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("TRUNCATE of table %s cannot add \"%s\" events for its rows: %s",
                       RelationGetRelationName(table_), event_type_, reason),
                is_child_ ? errhint("Use DELETE, or truncate the aggregate's root too.")
                          : errhint("Use DELETE, or send one event for all rows: %s", alter_call("event")));
        pg_unreachable();
    }

    template <typename Visit>
    void for_each_leaf(Visit visit) const {
        const List* members = find_all_inheritors(RelationGetRelid(table_), NoLock, nullptr);
        for (int i = 0; i < list_length(members); ++i) {
            Relation leaf = table_open(list_nth_oid(members, i), AccessShareLock);
            if (const Trigger* trigger = enabled_trigger(leaf, trigger_name_);
                trigger != nullptr && leaf->rd_rel->relkind != RELKIND_PARTITIONED_TABLE &&
                !list_member_oid(command_.earlier_tables, RelationGetRelid(leaf)))
                visit(leaf, *trigger);
            table_close(leaf, NoLock);
        }
    }

    void note_announced(Relation leaf) const {
        command_.announced = lappend_oid(command_.announced, RelationGetRelid(leaf));
        command_.relfilenodes = lappend_oid(
            command_.relfilenodes, is_emptied_in_place(leaf) ? InvalidOid : leaf->rd_rel->relfilenode);
    }

    void add_truncate_event() const {
        const Trigger* trigger = enabled_trigger(table_, trigger_name_);
        if (trigger == nullptr)
            return;
        const Capture& capture = *Capture::find(table_, *trigger);
        const char* schema = get_namespace_name(RelationGetNamespace(table_));
        const NullableDatum payload = written([&](Buffer& out) {
            out.append('{');
            if (RelationGetRelid(table_) != root_) {
                out.append(R"("partition":{"schema":)");
                json::write_string(out, schema);
                out.append(R"(,"table":)");
                json::write_string(out, RelationGetRelationName(table_));
                out.append('}');
            }
            out.append('}');
        });
        WaitingEvents* waiting = WaitingEvents::of(
            capture, table_, is_aggregate_ ? Wait::for_statement : wait_for(capture, table_));
        EventTarget(waiting).add(capture.outbox(), {truncate_op, payload});
        if (waiting != nullptr)
            waiting->note_truncate(capture, table_);
        for_each_leaf([&](Relation leaf, const Trigger&) { note_announced(leaf); });
    }

    void delete_rows() const {
        std::uint64_t rows = 0;
        for_each_leaf([&](Relation leaf, const Trigger&) {
            if (leaf->rd_rel->relkind == RELKIND_FOREIGN_TABLE)
                refuse_rows("some are in a foreign table");
            for_each_row(leaf, [&](TupleTableSlot*) { return ++rows <= most_rows; });
            if (rows > most_rows)
                refuse_rows("it has more than a million");
        });
        for_each_leaf([&](Relation leaf, const Trigger& trigger) {
            const ChangeHandler* handler = ChangeHandler::make(leaf, trigger);
            if (handler == nullptr)
                return;
            for_each_row(leaf, [&](TupleTableSlot* row) {
                handler->handle(leaf, {row, nullptr});
                return true;
            });
            note_announced(leaf);
        });
    }

    Relation table_;
    const char* trigger_name_;
    Command& command_;
    Oid root_ = InvalidOid;
    const char* event_type_ = nullptr;
    bool is_child_ = false;
    bool is_aggregate_ = false;
    std::string_view setting_; // empty if the trigger belongs to nothing
};

void announce(Relation table, const Trigger& trigger, Command& command, bool rows_are_gone) {
    begin_writing(&trigger);
    Truncation(table, trigger, command).announce(rows_are_gone);
    finish_writing(&trigger);
}

bool is_ours(std::string_view trigger_name) {
    return trigger_name.starts_with("!outbox:");
}

// A partition whose parent is truncated too is left to that.
void announce_for_all_captures(Oid oid, Command& command) {
    Relation table = table_open(oid, NoLock);
    const TriggerDesc* triggers = CopyTriggerDesc(table->trigdesc);
    for (int i = 0; triggers != nullptr && i < triggers->numtriggers; ++i) {
        const Trigger& trigger = triggers->triggers[i];
        if (is_ours(trigger.tgname) && TRIGGER_FOR_ROW(trigger.tgtype) && trigger.tgqual == nullptr &&
            !(trigger.tgisclone && list_member_oid(command.tables, get_partition_parent(oid, true))))
            announce(table, trigger, command, false);
    }
    table_close(table, NoLock);
}

bool may_truncate(Oid table) {
    bool is_missing = false;
    const char kind = get_rel_relkind(table);
    return (kind == RELKIND_RELATION || kind == RELKIND_PARTITIONED_TABLE || kind == RELKIND_FOREIGN_TABLE) &&
           !IsCatalogRelationOid(table) &&
           pg_class_aclcheck_ext(table, GetUserId(), ACL_TRUNCATE, &is_missing) == ACLCHECK_OK;
}

// Takes the locks that the command is about to take, in its order, and returns the tables that it will empty.
// None if it comes to a table that the command will refuse.
List* lock_tables(const TruncateStmt& truncate) {
    List* tables = NIL;
    for (int i = 0; i < list_length(truncate.relations); ++i) {
        const RangeVar* name = list_nth_node(RangeVar, truncate.relations, i);
        if (!may_truncate(RangeVarGetRelid(name, NoLock, true)))
            return NIL;
        const Oid table = RangeVarGetRelid(name, AccessExclusiveLock, false);
        if (!name->inh && get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE)
            return NIL;
        tables = name->inh ? list_concat_unique_oid(tables,
                                                    find_all_inheritors(table, AccessExclusiveLock, nullptr))
                           : list_append_unique_oid(tables, table);
    }
    for (List* referring = NIL; (referring = heap_truncate_find_FKs(tables)) != NIL;) {
        for (int i = 0; i < list_length(referring); ++i) {
            if (truncate.behavior != DROP_CASCADE || !may_truncate(list_nth_oid(referring, i)))
                return NIL;
            LockRelationOid(list_nth_oid(referring, i), AccessExclusiveLock);
        }
        tables = list_concat(tables, referring);
    }
    return tables;
}

// TRUNCATE always takes in a table's partitions, so their own triggers will have nothing left to do.
void announce_with_partitions(Relation table, Command& command) {
    const Oid oid = RelationGetRelid(table);
    List* added = table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE
                      ? list_difference_oid(find_all_inheritors(oid, NoLock, nullptr), command.tables)
                      : list_make1_oid(oid);
    command.earlier_tables = command.tables;
    command.tables = list_concat_copy(command.tables, added);
    for (int i = 0; i < list_length(added); ++i)
        announce_for_all_captures(list_nth_oid(added, i), command);
}

// An AFTER trigger of 0.1.0, for the one capture that it is named after.
void announce_late(Relation table, std::string_view row_trigger) {
    const TriggerDesc* triggers = CopyTriggerDesc(table->trigdesc);
    Command& command = command_of_trigger();
    for (int i = 0; i < triggers->numtriggers; ++i)
        if (row_trigger == triggers->triggers[i].tgname)
            announce(table, triggers->triggers[i], command, true);
}

// Without the hook, the command may have any other table too.
bool may_fire_users_before_trigger(const Command& command) {
    Relation catalog = table_open(TriggerRelationId, AccessShareLock);
    SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, nullptr, 0, nullptr);
    bool found = false;
    for (HeapTuple row = nullptr; !found && (row = systable_getnext(scan)) != nullptr;) {
        const auto* trigger = reinterpret_cast<Form_pg_trigger>(GETSTRUCT(row));
        found = TRIGGER_FOR_TRUNCATE(trigger->tgtype) && TRIGGER_FOR_BEFORE(trigger->tgtype) &&
                !is_ours(NameStr(trigger->tgname)) &&
                (command.trigger_memory != nullptr || list_member_oid(command.tables, trigger->tgrelid));
    }
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
    return found;
}

bool awaits_truncation(Relation table, const Command& command) {
    for (int i = 0; i < list_length(command.announced); ++i) {
        if (list_nth_oid(command.announced, i) != RelationGetRelid(table))
            continue;
        if (list_nth_oid(command.relfilenodes, i) == InvalidOid && may_fire_users_before_trigger(command))
            ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                    errmsg("a trigger cannot write to captured table %s during this TRUNCATE",
                           RelationGetRelationName(table)),
                    errdetail("The transaction has already created or emptied the table."),
                    errhint("Set a SAVEPOINT just before the TRUNCATE."));
        return list_nth_oid(command.relfilenodes, i) == table->rd_rel->relfilenode;
    }
    return false;
}

void process_utility(PlannedStmt* plan, const char* text, bool read_only_tree, ProcessUtilityContext context,
                     ParamListInfo parameters, QueryEnvironment* environment, DestReceiver* destination,
                     QueryCompletion* completion) {
    const auto run = [&] {
        (next_hook != nullptr ? next_hook : standard_ProcessUtility)(
            plan, text, read_only_tree, context, parameters, environment, destination, completion);
    };
    if (!IsA(plan->utilityStmt, TruncateStmt) || XactReadOnly) {
        run();
        return;
    }
    pg::entry([&] {
        Command command;
        pg::call([&] {
            if (OidIsValid(pg::find_registry()))
                command.tables = lock_tables(*castNode(TruncateStmt, plan->utilityStmt));
            // The events wait for the command's end, because it may empty their outbox too.
            begin_writing(&command);
            for (int i = 0; i < list_length(command.tables); ++i)
                announce_for_all_captures(list_nth_oid(command.tables, i), command);
            run();
            finish_writing(&command);
        });
    });
}

} // namespace

void fire_truncate_trigger(const TriggerData& fired) {
    Relation table = fired.tg_relation;
    const std::string_view name = fired.tg_trigger->tgname;
    const bool is_announced = std::ranges::any_of(commands, [&](const Command* command) {
        return command->is_running() && list_member_oid(command->tables, RelationGetRelid(table));
    });
    if (is_announced || !name.ends_with(trigger_suffix))
        return;
    if (TRIGGER_FIRED_BEFORE(fired.tg_event))
        announce_with_partitions(table, command_of_trigger());
    else
        announce_late(table, name.substr(0, name.size() - trigger_suffix.size()));
}

bool awaits_truncation(Relation table) {
    return std::ranges::any_of(commands, [&](const Command* command) {
        return command->is_running() && awaits_truncation(table, *command);
    });
}

bool is_restoring_partition(Relation table, const Trigger& trigger) {
    return trigger.tgisclone && strcmp(application_name, "pg_restore") == 0 &&
           has_privs_of_role(GetUserId(), table->rd_rel->relowner);
}

bool has_new_relfilenode(Relation table) {
    return new_relfilenode_subtransaction(table) != InvalidSubTransactionId;
}

void install_truncate_hook() {
    next_hook = std::exchange(ProcessUtility_hook, process_utility);
}

} // namespace outbox
