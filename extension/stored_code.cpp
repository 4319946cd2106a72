// What a stored predicate or query holds, read from its parse tree with the server's own walkers.
#include <algorithm>
#include <array>

#include "extension/capture/predicate.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/relation.h"
#include "access/transam.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/plannodes.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"
#include "utils/tuplestore.h"
}

namespace outbox {
namespace {

bool collect_nodes(Node* node, void* nodes) {
    if (node == nullptr)
        return false;
    *static_cast<List**>(nodes) = lappend(*static_cast<List**>(nodes), node);
#if PG_VERSION_NUM >= 160000
    const auto walker = collect_nodes;
#else
    const auto walker = reinterpret_cast<bool (*)()>(reinterpret_cast<void (*)()>(collect_nodes));
#endif
    return IsA(node, Query) ? query_tree_walker(castNode(Query, node), walker, nodes, 0)
                            : expression_tree_walker(node, walker, nodes);
}

// A node and all below it, those of subqueries too. Each comes just before its own descendants.
List* all_nodes(Node* root) {
    List* nodes = NIL;
    collect_nodes(root, static_cast<void*>(&nodes));
    return nodes;
}

// The same of a pg_node_tree.
List* all_nodes(Datum tree) {
    return all_nodes(static_cast<Node*>(stringToNode(TextDatumGetCString(tree))));
}

template <typename Test>
bool any_node(const List* nodes, Test test) {
    for (int i = 0; i < list_length(nodes); ++i)
        if (test(static_cast<Node*>(list_nth(nodes, i))))
            return true;
    return false;
}

bool collect_function(Oid function, void* functions) {
    *static_cast<List**>(functions) = list_append_unique_oid(*static_cast<List**>(functions), function);
    return false;
}

bool is_whole_row(Node* node) {
    return IsA(node, Var) && castNode(Var, node)->varattno == InvalidAttrNumber;
}

// The functions behind = and <> of two rows, also where IS DISTINCT FROM, NULLIF or IN uses them.
bool is_row_equality(Oid function, void* /*context*/) {
    return function == F_RECORD_EQ || function == F_RECORD_NE;
}

bool is_parameter(Node* node) {
    return IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_EXTERN;
}

bool calls(Node* node, std::string_view function) {
    return IsA(node, FuncExpr) && get_func_name(castNode(FuncExpr, node)->funcid) == function;
}

// Leaves out each node that passes `hides`, with all below it.
template <typename Hides, typename Test>
bool any_node_outside(Node* expression, Hides hides, Test test) {
    const List* nodes = all_nodes(expression);
    for (int i = 0; i < list_length(nodes); ++i) {
        auto* node = static_cast<Node*>(list_nth(nodes, i));
        if (test(node))
            return true;
        if (hides(node))
            i += list_length(all_nodes(node)) - 1;
    }
    return false;
}

// Leaves out what stands before AT TIME ZONE.
template <typename Test>
bool any_node_without_zone(Node* expression, Test test) {
    return any_node_outside(
        expression, [](Node* node) { return calls(node, "timezone"); }, test);
}

Oid base_type(Node* expression) {
    return getBaseType(exprType(expression));
}

bool is_local_time(Node* expression) {
    return base_type(expression) == TIMESTAMPOID || base_type(expression) == DATEOID;
}

// Whether an expression has a publisher's $1 or $2 and names no zone for it. A bound that was made text has
// none, as in the placeholders of pg_outbox apply.
bool has_bound(Node* expression) {
    return any_node_without_zone(expression, [](Node* node) {
        return is_parameter(node) || (calls(node, "to_char") && any_node(all_nodes(node), is_parameter));
    });
}

bool has_local_column(Node* expression) {
    return any_node_without_zone(expression,
                                 [](Node* node) { return IsA(node, Var) && is_local_time(node); });
}

// Whether a node is a comparison whose sides pass `test`, in either order.
template <typename Test>
bool compares(Node* node, Test test) {
    if (!IsA(node, OpExpr) || exprType(node) != BOOLOID || list_length(castNode(OpExpr, node)->args) != 2)
        return false;
    auto* left = static_cast<Node*>(linitial(castNode(OpExpr, node)->args));
    auto* right = static_cast<Node*>(lsecond(castNode(OpExpr, node)->args));
    return test(left, right) || test(right, left);
}

// As in "$1::date" or "date_trunc('day', $1)".
bool drops_time_of_day(Node* node) {
    if (!calls(node, "date_trunc"))
        return IsA(node, FuncExpr) && exprType(node) == DATEOID;
    const auto* unit = static_cast<const Const*>(linitial(castNode(FuncExpr, node)->args));
    if (!IsA(unit, Const) || unit->consttype != TEXTOID || unit->constisnull)
        return false;
    const char* name = TextDatumGetCString(unit->constvalue);
    return std::ranges::any_of(std::array{"day", "week", "month", "quarter", "year"},
                               [&](const char* whole) { return pg_strcasecmp(name, whole) == 0; });
}

// The dates that are compared with this parameter's time of day. One that places a row in its window is
// compared with both bounds. Any other is a filter, as in "valid_from < $2".
List* dates_compared_with_time(const List* nodes, int parameter) {
    const auto is_bound = [&](Node* node) {
        return is_parameter(node) && castNode(Param, node)->paramid == parameter;
    };
    List* dates = NIL;
    for (int i = 0; i < list_length(nodes); ++i)
        compares(static_cast<Node*>(list_nth(nodes, i)), [&](Node* day, Node* bound) {
            if (base_type(day) == DATEOID && !any_node(all_nodes(day), is_parameter) && !IsA(day, Const) &&
                base_type(bound) != DATEOID && any_node_outside(bound, drops_time_of_day, is_bound))
                dates = lappend(dates, day);
            return false;
        });
    return dates;
}

// As in "paid_at >= $1", or in "payments_since($1::timestamp)".
bool uses_bound_as_local_time(Node* node) {
    if (IsA(node, FuncExpr) && castNode(FuncExpr, node)->funcid >= FirstNormalObjectId)
        return any_node(castNode(FuncExpr, node)->args,
                        [](Node* argument) { return is_local_time(argument) && has_bound(argument); });
    return compares(node,
                    [](Node* column, Node* bound) { return has_local_column(column) && has_bound(bound); });
}

// As in "WITH w AS (SELECT $1 AS since)".
bool selects_bound(Node* node) {
    if (!IsA(node, TargetEntry))
        return false;
    auto* value = reinterpret_cast<Node*>(castNode(TargetEntry, node)->expr);
    return (is_local_time(value) || base_type(value) == TIMESTAMPTZOID) && has_bound(value);
}

// As in "paid_at >= w.since".
bool compares_local_column_with_column(Node* node) {
    return compares(node,
                    [](Node* local, Node* other) { return has_local_column(local) && IsA(other, Var); }) &&
           std::string_view(get_opname(castNode(OpExpr, node)->opno)) != "=";
}

// A trigger's WHEN clause has two rows of its table, OLD and NEW, in this order.
List* old_and_new(Relation table) {
    auto* statement = makeNode(PlannedStmt);
    List* names = NIL;
    for (const char* name : {"old", "new"}) {
        auto* row = makeNode(RangeTblEntry);
        row->rtekind = RTE_RELATION;
        row->relid = RelationGetRelid(table);
        row->relkind = table->rd_rel->relkind;
        row->rellockmode = AccessShareLock;
        row->alias = row->eref = makeAlias(name, NIL);
        statement->rtable = lappend(statement->rtable, row);
        names = lappend(names, pstrdup(name));
    }
    return deparse_context_for_plan_tree(statement, names);
}

// Null if the table has no such trigger, or if its WHEN clause holds no predicate.
const char* predicate_text(Relation table, const char* trigger_name) {
    Node* test = find_stored_predicate(table, trigger_name);
    if (test == nullptr || !IsA(test, BooleanTest))
        return nullptr;
    return deparse_expression(reinterpret_cast<Node*>(castNode(BooleanTest, test)->arg), old_and_new(table),
                              true, false);
}

} // namespace
} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_called_functions) {
    const List* nodes = outbox::all_nodes(PG_GETARG_DATUM(0));
    List* functions = NIL;
    // A cast through text calls its types' input and output functions, which need no privilege.
    for (int i = 0; i < list_length(nodes); ++i)
        if (auto* node = static_cast<Node*>(list_nth(nodes, i)); !IsA(node, CoerceViaIO))
            check_functions_in_node(node, outbox::collect_function, static_cast<void*>(&functions));

    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    const auto& result = *reinterpret_cast<ReturnSetInfo*>(fcinfo->resultinfo);
    for (int i = 0; i < list_length(functions); ++i) {
        Datum function = ObjectIdGetDatum(list_nth_oid(functions, i));
        bool is_null = false;
        tuplestore_putvalues(result.setResult, result.setDesc, &function, &is_null);
    }
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_uses_parameter) {
    const int number = PG_GETARG_INT32(1);
    PG_RETURN_BOOL(outbox::any_node(outbox::all_nodes(PG_GETARG_DATUM(0)), [&](Node* node) {
        return outbox::is_parameter(node) && castNode(Param, node)->paramid == number;
    }));
}

PG_OUTBOX_FUNCTION(outbox_compares_local_times) {
    using namespace outbox;
    const List* nodes = all_nodes(PG_GETARG_DATUM(0));
    PG_RETURN_BOOL(any_node(nodes, uses_bound_as_local_time) ||
                   (any_node(nodes, selects_bound) && any_node(nodes, compares_local_column_with_column)));
}

PG_OUTBOX_FUNCTION(outbox_compares_date_with_time) {
    using namespace outbox;
    const List* nodes = all_nodes(PG_GETARG_DATUM(0));
    PG_RETURN_BOOL(
        list_intersection(dates_compared_with_time(nodes, 1), dates_compared_with_time(nodes, 2)) != NIL);
}

PG_OUTBOX_FUNCTION(outbox_compares_whole_rows) {
    using namespace outbox;
    const List* nodes = all_nodes(PG_GETARG_DATUM(0));
    PG_RETURN_BOOL(any_node(nodes, is_whole_row) && any_node(nodes, [](Node* node) {
                       return check_functions_in_node(node, is_row_equality, nullptr);
                   }));
}

PG_OUTBOX_FUNCTION(outbox_predicate_text) {
    Relation table = try_relation_open(PG_GETARG_OID(0), AccessShareLock);
    if (table == nullptr)
        PG_RETURN_NULL();
    const char* text = outbox::predicate_text(table, NameStr(*PG_GETARG_NAME(1)));
    relation_close(table, AccessShareLock);
    if (text == nullptr)
        PG_RETURN_NULL();
    PG_RETURN_TEXT_P(cstring_to_text(text));
}
