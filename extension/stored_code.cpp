// What a stored predicate or query holds, read from its parse tree with the server's own walkers.
#include "extension/capture/predicate.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/relation.h"
#include "funcapi.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/plannodes.h"
#include "utils/fmgroids.h"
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

// Every node of a pg_node_tree, those of subqueries too.
List* all_nodes(Datum tree) {
    List* nodes = NIL;
    collect_nodes(static_cast<Node*>(stringToNode(TextDatumGetCString(tree))), static_cast<void*>(&nodes));
    return nodes;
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
        return IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_EXTERN &&
               castNode(Param, node)->paramid == number;
    }));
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
