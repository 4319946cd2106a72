#include "extension/emit/column_defaults.hpp"

extern "C" {
#include "executor/executor.h"
#include "executor/spi.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

Node* default_of(Relation outbox, const char* column) {
    const int number = SPI_fnumber(RelationGetDescr(outbox), column);
    return number > 0 ? build_column_default(outbox, number) : nullptr;
}

} // namespace

bool has_own_default(Relation outbox, const char* column, Oid standard) {
    Node* expression = default_of(outbox, column);
    return expression != nullptr &&
           !(IsA(expression, FuncExpr) && castNode(FuncExpr, expression)->funcid == standard);
}

NullableDatum evaluate_default(Relation outbox, const char* column) {
    NullableDatum result = {0, true};
    if (Node* expression = default_of(outbox, column)) {
        ExprState* state = ExecInitExpr(expression_planner(reinterpret_cast<Expr*>(expression)), nullptr);
        ExprContext* context = CreateStandaloneExprContext();
        result.value = ExecEvalExprSwitchContext(state, context, &result.isnull);
        int16 length = 0;
        bool by_value = false;
        get_typlenbyval(exprType(expression), &length, &by_value);
        if (!result.isnull)
            result.value = datumCopy(result.value, by_value, length);
        FreeExprContext(context, true);
    }
    return result;
}

} // namespace outbox
