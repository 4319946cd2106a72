#include <algorithm>
#include <unordered_map>

#include "pg/guard.hpp"
#include "pg/internals/plpgsql_cache.hpp"

extern "C" {
#include "catalog/namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/proclang.h"
#include "plpgsql.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/regproc.h"
#include "utils/syscache.h"
}

namespace outbox::pg::plpgsql {
namespace {

Oid acting_for = InvalidOid;
void** installed = nullptr; // PL/pgSQL's plugin

template <typename Function>
Function library_function(const char* name) {
    return reinterpret_cast<Function>(load_external_function("$libdir/plpgsql", name, true, nullptr));
}

PGFunction call_handler() {
    static PGFunction handler = nullptr;
    if (handler == nullptr)
        handler = library_function<PGFunction>("plpgsql_call_handler");
    return handler;
}

// The session's compiled copy for this call, which is made if there is no valid one.
PLpgSQL_function& compiled(FunctionCallInfo fcinfo) {
    static decltype(&plpgsql_compile) compile = nullptr;
    if (compile == nullptr)
        compile = library_function<decltype(compile)>("plpgsql_compile");
    return *compile(fcinfo, false);
}

auto& cache_entry(PLpgSQL_function& function) {
#if PG_VERSION_NUM >= 180000
    return function.cfunc;
#else
    return function;
#endif
}

// Says for which role a copy was compiled. It lives in the copy's memory, and so ends with it.
class Approval {
public:
    explicit Approval(const PLpgSQL_function& function) : function_(&function) {
        roles()[function_] = acting_for;
    }
    Approval(const Approval&) = delete;
    Approval& operator=(const Approval&) = delete;
    ~Approval() { roles().erase(function_); }

    static bool covers(const PLpgSQL_function& function) {
        const auto found = roles().find(&function);
        return found != roles().end() && found->second == acting_for;
    }

private:
    static std::unordered_map<const PLpgSQL_function*, Oid>& roles() {
        static std::unordered_map<const PLpgSQL_function*, Oid> all;
        return all;
    }

    const PLpgSQL_function* function_;
};

// Other calls may still point to the copy. The server never frees or reuses one that seems to be in use, and
// sends them to its successor.
void abandon(PLpgSQL_function& function) {
    cache_entry(function).fn_xmin = InvalidTransactionId;
    ++cache_entry(function).use_count;
}

void compile_again(PLpgSQL_function& former, FunctionCallInfo fcinfo) {
    if (cache_entry(former).use_count > 0)
        abandon(former);
    cache_entry(former).fn_xmin = InvalidTransactionId;
    try {
        call([&] {
            const PLpgSQL_function& fresh = compiled(fcinfo);
            make_in<Approval>(fresh.fn_cxt, fresh);
        });
    } catch (...) {
        abandon(former); // the server compiles in place, and has left it half built
        throw;
    }
}

Datum call_approved(FunctionCallInfo fcinfo) {
    if (OidIsValid(acting_for))
        entry([&] {
            if (PLpgSQL_function& function = compiled(fcinfo); !Approval::covers(function))
                compile_again(function, fcinfo);
        });
    return call_handler()(fcinfo);
}

Oid catalog_value(int cache, Oid object, AttrNumber column) {
    return GetSysCacheOid1(cache, column, ObjectIdGetDatum(object));
}

// InvalidOid for what has no type that was looked up by name.
Oid declared_type(const PLpgSQL_function& function, int number) {
    const int* arguments_end = function.fn_argvarnos + function.fn_nargs;
    if (std::find(function.fn_argvarnos, arguments_end, number) != arguments_end)
        return InvalidOid;
    const PLpgSQL_datum* datum = function.datums[number];
    if (datum->dtype == PLPGSQL_DTYPE_VAR)
        return reinterpret_cast<const PLpgSQL_var*>(datum)->datatype->typoid;
    return datum->dtype == PLPGSQL_DTYPE_REC ? reinterpret_cast<const PLpgSQL_rec*>(datum)->rectypeid
                                             : InvalidOid;
}

// A call that the transaction had set up before, such as that of a domain's check, is not intercepted. It is
// too late to compile that function again, so it may run only if its types bring no other role's code.
void refuse_foreign_types(PLpgSQL_execstate* /*state*/, PLpgSQL_function* function) {
    if (!OidIsValid(acting_for) || !OidIsValid(function->fn_oid) || Approval::covers(*function))
        return;
    for (int number = 0; number < function->ndatums; ++number) {
        const Oid type = declared_type(*function, number);
        if (type < FirstNormalObjectId)
            continue;
        const Oid owner = catalog_value(TYPEOID, type, Anum_pg_type_typowner);
        if (!has_privs_of_role(owner, acting_for) &&
            !has_privs_of_role(owner, catalog_value(PROCOID, function->fn_oid, Anum_pg_proc_proowner)))
            ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                    errmsg("function %s cannot run as role %s with this session's type %s",
                           format_procedure(function->fn_oid), GetUserNameFromId(acting_for, false),
                           format_type_be_qualified(type)),
                    errhint("Write to the table in a transaction that has not called the function before."));
    }
}

} // namespace

void prepare() {
    installed = call([] { return find_rendezvous_variable("PLpgSQL_plugin"); });
}

void act_for(Oid role) {
    static PLpgSQL_plugin guard = [] {
        PLpgSQL_plugin plugin{};
        plugin.func_setup = refuse_foreign_types;
        return plugin;
    }();
    static void* displaced = nullptr;

    // PL/pgSQL has room for one plugin. A debugger must not step into an owner's code anyway.
    if (OidIsValid(role) && *installed != &guard)
        displaced = std::exchange(*installed, &guard);
    else if (!OidIsValid(role) && *installed == &guard)
        *installed = displaced;
    acting_for = role;
}

// No role can have compiled the extension's own functions, since none may execute them.
bool is_intercepted(Oid function) {
    return OidIsValid(acting_for) &&
           catalog_value(PROCOID, function, Anum_pg_proc_prolang) == get_language_oid("plpgsql", true) &&
           get_func_namespace(function) != get_namespace_oid("outbox", true);
}

void intercept(FmgrInfo& function) {
    if (function.fn_addr == call_handler() && is_intercepted(function.fn_oid))
        function.fn_addr = call_approved;
}

} // namespace outbox::pg::plpgsql
