// Turns the text of a user's query into a function; see control/registry/stored_queries.sql.
#include "extension/stored_query.hpp"

#include <array>

#include "extension/admin/caller.hpp"
#include "pg/run_as.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "parser/analyze.h"
#include "parser/parse_relation.h"
#include "parser/parser.h"
#include "utils/array.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
}

namespace outbox {
namespace {

Query* analyze_select(const char* text, const oidvector& parameters) {
    const List* statements = raw_parser(text, RAW_PARSE_DEFAULT);
    if (list_length(statements) != 1 || !IsA(linitial_node(RawStmt, statements)->stmt, SelectStmt))
        ereport(ERROR, errcode(ERRCODE_SYNTAX_ERROR), errmsg("it is not a single SELECT"));
    Query* query = parse_analyze_fixedparams(linitial_node(RawStmt, statements), text, parameters.values,
                                             parameters.dim1, nullptr);
    if (query->commandType != CMD_SELECT || query->hasModifyingCTE || query->rowMarks != NIL)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("it writes or locks rows"));
    if (isQueryUsingTempRelation(query))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("it reads a temporary table"));
    return query;
}

// The query's parameters, and then its columns as those of RETURNS TABLE.
class Signature {
public:
    Signature(const oidvector& parameters, const Query& query) {
        // Without names they would be dumped as "".
        for (int i = 0; i < parameters.dim1; ++i)
            add(psprintf("$%d", i + 1), parameters.values[i], PROARGMODE_IN);
        for (int i = 0; i < list_length(query.targetList); ++i)
            if (const TargetEntry* column = list_nth_node(TargetEntry, query.targetList, i); !column->resjunk)
                add_column(column->resname, exprType(reinterpret_cast<Node*>(column->expr)));
        if (!OidIsValid(result_))
            ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH), errmsg("it returns no column"));
    }

    Oid result() const { return result_; }
    Datum types() const { return makeArrayResult(types_, CurrentMemoryContext); }
    Datum modes() const { return makeArrayResult(modes_, CurrentMemoryContext); }
    Datum names() const { return makeArrayResult(names_, CurrentMemoryContext); }

private:
    void add_column(const char* name, Oid type) {
        if (get_typtype(type) == TYPTYPE_PSEUDO)
            ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                    errmsg("its column \"%s\" has pseudo-type %s", name, format_type_be(type)));
        if (list_member(columns_, makeString(pstrdup(name))))
            ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN), errmsg("it returns \"%s\" twice", name));
        columns_ = lappend(columns_, makeString(pstrdup(name)));
        result_ = OidIsValid(result_) ? RECORDOID : type;
        add(name, type, PROARGMODE_TABLE);
    }

    void add(const char* name, Oid type, char mode) {
        types_ = accumArrayResult(types_, ObjectIdGetDatum(type), false, OIDOID, CurrentMemoryContext);
        modes_ = accumArrayResult(modes_, CharGetDatum(mode), false, CHAROID, CurrentMemoryContext);
        names_ = accumArrayResult(names_, CStringGetTextDatum(name), false, TEXTOID, CurrentMemoryContext);
    }

    ArrayBuildState* types_ = nullptr;
    ArrayBuildState* modes_ = nullptr;
    ArrayBuildState* names_ = nullptr;
    List* columns_ = NIL;
    Oid result_ = InvalidOid;
};

// It belongs to the extension's owner, so that nobody else can change it, and runs as whoever calls it.
void create_function(const char* name, oidvector* parameters, Query* query) {
    constexpr float4 default_cost = 100;
    constexpr float4 default_rows = 1000;
    const Signature signature(*parameters, *query);
    Node* body = reinterpret_cast<Node*>(lappend(NIL, lappend(NIL, query)));
    ProcedureCreate(name, get_namespace_oid("outbox", false), false, true, signature.result(), GetUserId(),
                    SQLlanguageId, InvalidOid, "", nullptr, body, PROKIND_FUNCTION, false, false, false,
                    PROVOLATILE_STABLE, PROPARALLEL_UNSAFE, parameters, signature.types(), signature.modes(),
                    signature.names(), NIL, PointerGetDatum(nullptr),
#if PG_VERSION_NUM >= 180000
                    NIL,
#endif
                    PointerGetDatum(nullptr), InvalidOid, default_cost, default_rows);
    CommandCounterIncrement();
}

// Names mean what they do for the caller. Even parsing can run a domain's checks, so it is done as `role`.
template <typename Body>
auto with_callers_names(Oid role, Body body) {
    const char* search_path = caller_search_path();
    return pg::run_as(role, [&] {
        pg::override_setting("search_path", search_path);
        return body();
    });
}

} // namespace

void pin_output_settings() {
    constexpr std::array<std::pair<const char*, const char*>, 7> settings = {{{"TimeZone", "UTC"},
                                                                              {"DateStyle", "ISO, MDY"},
                                                                              {"IntervalStyle", "postgres"},
                                                                              {"extra_float_digits", "1"},
                                                                              {"bytea_output", "hex"},
                                                                              {"lc_monetary", "C"},
                                                                              {"row_security", "on"}}};
    for (const auto& [name, value] : settings)
        if (strcmp(GetConfigOption(name, false, false), value) != 0)
            pg::override_setting(name, value);
}

PreparedQuery prepare_stored_query(const char* name, std::span<Oid> parameter_types, Oid role) {
    StringInfo call = makeStringInfo();
    appendStringInfo(call, "SELECT * FROM outbox.%s(", quote_identifier(name));
    for (std::size_t i = 0; i < parameter_types.size(); ++i)
        appendStringInfo(call, "%s$%zu", i == 0 ? "" : ", ", i + 1);
    appendStringInfoChar(call, ')');
    return pg::run_as(role, [&] { return PreparedQuery(call->data, parameter_types, RowSecurity::applies); });
}

} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_create_query_function) {
    using namespace outbox;
    require_superuser(fcinfo);
    ArrayType* types = PG_GETARG_ARRAYTYPE_P(2);
    if (array_contains_nulls(types))
        elog(ERROR, "a query's parameter has no type");
    oidvector* parameters = buildoidvector(reinterpret_cast<const Oid*>(ARR_DATA_PTR(types)),
                                           ArrayGetNItems(ARR_NDIM(types), ARR_DIMS(types)));
    const char* source = text_to_cstring(PG_GETARG_TEXT_PP(3));
    Query* query = with_callers_names(PG_GETARG_OID(1), [&] { return analyze_select(source, *parameters); });
    create_function(NameStr(*PG_GETARG_NAME(0)), parameters, query);
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_look_up) {
    outbox::require_superuser(fcinfo);
    const Oid finder = PG_GETARG_OID(1);
    LOCAL_FCINFO(lookup, 1);
    FmgrInfo function;
    fmgr_info(finder, &function);
    InitFunctionCallInfoData(*lookup, &function, 1, InvalidOid, nullptr, nullptr);
    lookup->args[0] = fcinfo->args[2];
    const Datum found =
        outbox::with_callers_names(PG_GETARG_OID(0), [&] { return FunctionCallInvoke(lookup); });
    fcinfo->isnull = lookup->isnull;
    return found;
}
