#include "extension/query_rows.hpp"

#include "pg/guard.hpp"
#include "pg/internals/before_commit.hpp"

extern "C" {
#include "utils/plancache.h"
}

namespace outbox {
namespace {

int security_context() {
    Oid user = InvalidOid;
    int context = 0;
    GetUserIdAndSecContext(&user, &context);
    return context;
}

// Returns the one before. After an error, the transaction's abort puts that back.
int set_security_context(int context) {
    const int previous = security_context();
    SetUserIdAndSecContext(GetUserId(), context);
    return previous;
}

int apply(RowSecurity row_security) {
    return set_security_context(security_context() |
                                (row_security == RowSecurity::spares_owner ? SECURITY_NOFORCE_RLS : 0));
}

struct Receiver {
    DestReceiver callbacks;
    void (*visitor)(TupleTableSlot*, void*);
    void* closure;
    MemoryContext memory;
    int security_context;
};

bool receive(TupleTableSlot* row, DestReceiver* self) {
    const auto& receiver = *reinterpret_cast<Receiver*>(self);
    const int query_context = set_security_context(receiver.security_context);
    MemoryContext outer = MemoryContextSwitchTo(receiver.memory);
    slot_getallattrs(row);
    pg::entry([&] { receiver.visitor(row, receiver.closure); });
    MemoryContextSwitchTo(outer);
    MemoryContextReset(receiver.memory);
    set_security_context(query_context);
    return true;
}

ParamListInfo bind(SPIPlanPtr plan, const NullableDatum* values) {
    ParamListInfo parameters = makeParamList(SPI_getargcount(plan));
    for (int i = 0; values != nullptr && i < parameters->numParams; ++i)
        parameters->params[i] = {values[i].value, values[i].isnull, PARAM_FLAG_CONST,
                                 SPI_getargtypeid(plan, i)};
    return parameters;
}

} // namespace

PreparedQuery::PreparedQuery(const char* text, std::span<Oid> parameter_types, RowSecurity row_security)
    : row_security_(row_security) {
    auto* cleanup = static_cast<MemoryContextCallback*>(palloc(sizeof(MemoryContextCallback)));
    const int outer = apply(row_security);
    SPI_connect();
    plan_ = SPI_prepare_cursor(text, static_cast<int>(parameter_types.size()), parameter_types.data(),
                               CURSOR_OPT_GENERIC_PLAN);
    if (plan_ == nullptr)
        elog(ERROR, "could not prepare \"%s\": %s", text, SPI_result_code_string(SPI_result));
    SPI_keepplan(plan_);
    SPI_finish();
    set_security_context(outer);

    cleanup->func = [](void* plan) { SPI_freeplan(static_cast<SPIPlanPtr>(plan)); };
    cleanup->arg = plan_;
    MemoryContextRegisterResetCallback(CurrentMemoryContext, cleanup);
}

void PreparedQuery::lock_tables() const {
    const int outer = apply(row_security_);
    SPI_connect();
    CachedPlan* cached = SPI_plan_get_cached_plan(plan_);
    pg::refuse_foreign_tables(*linitial_node(PlannedStmt, cached->stmt_list));
    ReleaseCachedPlan(cached, CurrentResourceOwner);
    SPI_finish();
    set_security_context(outer);
}

void PreparedQuery::run(const NullableDatum* parameters, bool read_only, Visitor visitor,
                        void* closure) const {
    const auto nothing = [](DestReceiver*) {};
    const int outer = apply(row_security_);
    SPI_connect();
    // SPI counts no rows for DestNone.
    Receiver receiver{{receive, [](DestReceiver*, int, TupleDesc) {}, nothing, nothing, DestTuplestore},
                      visitor,
                      closure,
                      AllocSetContextCreate(CurrentMemoryContext, "pg_outbox row", ALLOCSET_DEFAULT_SIZES),
                      outer};
    SPIExecuteOptions options{};
    options.params = bind(plan_, parameters);
    options.read_only = read_only;
    options.must_return_tuples = true;
    options.dest = &receiver.callbacks;
    if (const int result = SPI_execute_plan_extended(plan_, &options); result < 0)
        elog(ERROR, "could not run a query: %s", SPI_result_code_string(result));
    SPI_finish();
    set_security_context(outer);
}

void store_as_table_row(TupleTableSlot* selected, TupleTableSlot* row) {
    ExecClearTuple(row);
    TupleDesc given = selected->tts_tupleDescriptor;
    int next = 0;
    for (int i = 0; i < row->tts_tupleDescriptor->natts; ++i) {
        Form_pg_attribute column = TupleDescAttr(row->tts_tupleDescriptor, i);
        row->tts_isnull[i] = true;
        if (column->attisdropped)
            continue;
        if (next == given->natts || TupleDescAttr(given, next)->atttypid != column->atttypid)
            ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                    errmsg("the query does not return column \"%s\" in its place", NameStr(column->attname)));
        row->tts_values[i] = selected->tts_values[next];
        row->tts_isnull[i] = selected->tts_isnull[next++];
    }
    ExecStoreVirtualTuple(row);
}

} // namespace outbox
