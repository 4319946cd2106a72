#include "extension/capture/predicate.hpp"

#include "extension/admin/caller.hpp"
#include "pg/run_as.hpp"

extern "C" {
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parser.h"
#include "rewrite/rewriteHandler.h"
#include "rewrite/rewriteManip.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

template <typename T>
Node* as_node(T* node) {
    return reinterpret_cast<Node*>(node);
}

Node* name_node(const char* name) {
    return as_node(makeString(pstrdup(name)));
}

// Parses one expression. This mode of the parser takes a whole SELECT without its first word, so anything
// beyond a single target, such as a FROM clause, must be refused here.
Node* parse_expression(const char* text) {
    auto* select =
        castNode(SelectStmt, linitial_node(RawStmt, raw_parser(text, RAW_PARSE_PLPGSQL_EXPR))->stmt);
    auto* bare = makeNode(SelectStmt);
    bare->targetList = select->targetList;
    bare->limitOption = select->limitOption;
    if (list_length(select->targetList) != 1 ||
        linitial_node(ResTarget, select->targetList)->name != nullptr || !equal(select, bare))
        ereport(ERROR, errcode(ERRCODE_SYNTAX_ERROR), errmsg("it is not a single expression"));
    return linitial_node(ResTarget, select->targetList)->val;
}

// Turns "status" and "orders.status" into "new.status".
bool qualify_columns(Node* node, void* table_name) {
    if (node == nullptr)
        return false;
    if (!IsA(node, ColumnRef)) {
#if PG_VERSION_NUM >= 160000
        return raw_expression_tree_walker(node, qualify_columns, table_name);
#else
        const auto untyped = reinterpret_cast<void (*)()>(qualify_columns);
        return raw_expression_tree_walker(node, reinterpret_cast<bool (*)()>(untyped), table_name);
#endif
    }
    List*& fields = castNode(ColumnRef, node)->fields;
    if (list_length(fields) == 1)
        fields = lcons(name_node("new"), fields);
    else if (equal(linitial(fields), name_node(static_cast<const char*>(table_name))))
        linitial(fields) = name_node("new");
    else if (equal(linitial(fields), name_node("old")))
        ereport(ERROR, errcode(ERRCODE_INVALID_COLUMN_REFERENCE), errmsg("only update_when sees OLD"));
    return false;
}

// Returns "false AND (predicate) IS TRUE", the WHEN clause that stores a predicate but never fires.
Node* never_true(Node* predicate) {
    auto* test = makeNode(BooleanTest);
    test->arg = reinterpret_cast<Expr*>(predicate);
    test->booltesttype = IS_TRUE;
    test->location = -1;
    auto* never = makeNode(A_Const);
    never->val.boolval = *makeBoolean(false);
    never->location = -1;
    return as_node(makeBoolExpr(AND_EXPR, lappend(lappend(NIL, never), test), -1));
}

void store_predicate(Relation table, const char* trigger_name, const char* text, bool bare_columns) {
    Node* predicate = parse_expression(text);
    if (bare_columns)
        qualify_columns(predicate, RelationGetRelationName(table));

    auto* statement = makeNode(CreateTrigStmt);
    statement->replace = true;
    statement->trigname = pstrdup(trigger_name);
    statement->relation =
        makeRangeVar(get_namespace_name(RelationGetNamespace(table)), RelationGetRelationName(table), -1);
    statement->funcname = lappend(lappend(NIL, name_node("outbox")), name_node("capture_change"));
    statement->row = true;
    statement->timing = TRIGGER_TYPE_AFTER;
    statement->events = TRIGGER_TYPE_UPDATE;
    statement->whenClause = never_true(predicate);
    CreateTrigger(statement, text, RelationGetRelid(table), InvalidOid, InvalidOid, InvalidOid, InvalidOid,
                  InvalidOid, nullptr, false, false);
    CommandCounterIncrement();
}

// A function that the owner may not call should fail now, and not at the application's next write.
void check_predicate(Relation table, const char* trigger_name) {
    pg::run_as(table->rd_rel->relowner, [&] { return Predicate(table, trigger_name); });
}

} // namespace

Node* find_stored_predicate(Relation table, const char* trigger_name) {
    const TriggerDesc* triggers = table->trigdesc;
    for (int i = 0; triggers != nullptr && i < triggers->numtriggers; ++i) {
        const Trigger& trigger = triggers->triggers[i];
        if (strcmp(trigger.tgname, trigger_name) != 0 || trigger.tgqual == nullptr)
            continue;
        const auto* clause = static_cast<const BoolExpr*>(stringToNode(trigger.tgqual));
        if (is_andclause(clause) && list_length(clause->args) == 2)
            return static_cast<Node*>(lsecond(clause->args));
    }
    return nullptr;
}

Node* stored_predicate(Relation table, const char* trigger_name) {
    if (Node* predicate = find_stored_predicate(table, trigger_name))
        return predicate;
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("trigger \"%s\" on table %s no longer holds its capture's predicate", trigger_name,
                   RelationGetRelationName(table)),
            errhint("Set the predicate again with outbox.alter_capture()."));
    pg_unreachable();
}

Predicate::Predicate(Relation table, const char* trigger_name) : context_(CreateStandaloneExprContext()) {
    Node* predicate = stored_predicate(table, trigger_name);
#if PG_VERSION_NUM >= 180000
    predicate = expand_generated_columns_in_expr(predicate, table, PRS2_OLD_VARNO);
    predicate = expand_generated_columns_in_expr(predicate, table, PRS2_NEW_VARNO);
#endif
    ChangeVarNodes(predicate, PRS2_OLD_VARNO, INNER_VAR, 0);
    ChangeVarNodes(predicate, PRS2_NEW_VARNO, OUTER_VAR, 0);
    expression_ = ExecInitExpr(expression_planner(reinterpret_cast<Expr*>(predicate)), nullptr);
}

bool Predicate::holds(TupleTableSlot* old_row, TupleTableSlot* new_row) const {
    ResetExprContext(context_);
    context_->ecxt_innertuple = old_row;
    context_->ecxt_outertuple = new_row;
    bool is_null = false;
    const Datum result = ExecEvalExprSwitchContext(expression_, context_, &is_null);
    return !is_null && DatumGetBool(result);
}

} // namespace outbox

// Names mean what they do for the caller. Even parsing can run a domain's checks, so it is done as the owner.
PG_OUTBOX_FUNCTION(outbox_store_predicate) {
    using namespace outbox;
    require_superuser(fcinfo);
    Relation table = table_open(PG_GETARG_OID(0), ShareRowExclusiveLock);
    const char* trigger_name = text_to_cstring(PG_GETARG_TEXT_PP(1));
    const char* predicate = text_to_cstring(PG_GETARG_TEXT_PP(2));
    const char* search_path = caller_search_path();
    const Oid owner = table->rd_rel->relowner;

    pg::run_as(owner, [&] {
        pg::override_setting("search_path", search_path);
        store_predicate(table, trigger_name, predicate, PG_GETARG_BOOL(3));
    });
    check_predicate(table, trigger_name);
    table_close(table, NoLock);
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_check_predicate) {
    outbox::require_superuser(fcinfo);
    Relation table = table_open(PG_GETARG_OID(0), AccessShareLock);
    outbox::check_predicate(table, text_to_cstring(PG_GETARG_TEXT_PP(1)));
    table_close(table, NoLock);
    PG_RETURN_VOID();
}
