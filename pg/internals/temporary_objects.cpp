#include "pg/internals/temporary_objects.hpp"

#include <algorithm>
#include <vector>

#include "common/error.hpp"
#include "common/spelling.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_cast.h"
#include "catalog/pg_class.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
}

namespace outbox::pg::temporary_objects {
namespace {

constexpr int opened_flag = XACT_FLAGS_ACCESSEDTEMPNAMESPACE;

// A temporary type through which a role can have code run: by a check, or by a cast.
struct TypeWithCode {
    Oid type;
    // Whose doing that is. If one of them has a role's privileges, running the code as that role gains
    // nothing.
    std::vector<Oid> authors;
};

// The session's temporary objects, as of `listed_version` of the catalogs.
std::vector<Oid> relation_owners;
std::vector<TypeWithCode> types_with_code;
std::uint64_t catalog_version = 1;
std::uint64_t listed_version = 0;
Oid listed_for = InvalidOid; // the session's user, which SET SESSION AUTHORIZATION changes

Oid watched_role = InvalidOid;
ExecutorStart_hook_type next_start = nullptr;
object_access_hook_type next_access = nullptr;

Oid type_value(Oid type, AttrNumber column) {
    return GetSysCacheOid1(TYPEOID, column, ObjectIdGetDatum(type));
}

// A relation is also a type, which has those of its columns. Only the session's own types count there, since
// a staging table often has a domain of some third role's. The session's user counts beside the relation's
// owner, because it may have made the type as one of its roles, and the relation as another.
void list_relation(Oid relation) {
    const auto value = [&](AttrNumber column) {
        return GetSysCacheOid1(RELOID, column, ObjectIdGetDatum(relation));
    };
    const Oid owner = value(Anum_pg_class_relowner);
    const Oid row_type = value(Anum_pg_class_reltype);
    relation_owners.push_back(owner);
    // A dropped column has no type, and one past the last has no name.
    for (AttrNumber column = 1; OidIsValid(row_type) && get_attname(relation, column, true) != nullptr;
         ++column) {
        const Oid type = get_atttype(relation, column);
        if (type < FirstNormalObjectId)
            continue;
        const Oid author = type_value(type, Anum_pg_type_typowner);
        for (const Oid chooser : {owner, GetSessionUserId()})
            if (is_member_of_role(chooser, author))
                types_with_code.push_back({row_type, {author, owner, chooser}});
    }
}

void list_type(Oid type) {
    const Oid author = type_value(type, Anum_pg_type_typowner);
    types_with_code.push_back({type, {author}});
}

void list_members(Oid schema) {
    ScanKeyData keys[2];
    ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber, F_OIDEQ,
                ObjectIdGetDatum(NamespaceRelationId));
    ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(schema));
    Relation catalog = table_open(DependRelationId, AccessShareLock);
    SysScanDesc scan = systable_beginscan(catalog, DependReferenceIndexId, true, nullptr, 2, keys);
    while (HeapTuple row = systable_getnext(scan)) {
        const auto& member = *reinterpret_cast<Form_pg_depend>(GETSTRUCT(row));
        if (member.classid == RelationRelationId)
            list_relation(member.objid);
        else if (member.classid == TypeRelationId)
            list_type(member.objid);
    }
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
}

void list_casts(Oid schema) {
    Relation catalog = table_open(CastRelationId, AccessShareLock);
    SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, nullptr, 0, nullptr);
    while (HeapTuple row = systable_getnext(scan)) {
        const auto& cast = *reinterpret_cast<Form_pg_cast>(GETSTRUCT(row));
        for (const Oid type : {cast.castsource, cast.casttarget})
            if (type >= FirstNormalObjectId && type_value(type, Anum_pg_type_typnamespace) == schema)
                list_type(type);
    }
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
}

void list_objects(Oid schema) {
    const std::uint64_t version = catalog_version;
    listed_version = 0;
    relation_owners.clear();
    types_with_code.clear();
    list_members(schema);
    if (!relation_owners.empty())
        list_casts(schema);
    listed_version = version;
    listed_for = GetSessionUserId();
}

std::string name_of(Oid role) {
    return in_quotes(call([&] { return GetUserNameFromId(role, false); }));
}

[[noreturn]] void refuse_relation(const std::string& relation) {
    throw Error(sqlstate::insufficient_privilege,
                "code that runs as role " + name_of(watched_role) + " cannot use " + relation,
                "Qualify the name in that code with its schema, or give the function a SET search_path. To "
                "pass it a value from the session, use a setting.");
}

// A plan that the session has cached opens no view, so the flag would miss it.
void refuse_in_plan(const PlannedStmt& plan) {
    for (int i = 0; i < list_length(plan.rtable); ++i) {
        const Oid relation = list_nth_node(RangeTblEntry, plan.rtable, i)->relid;
        if (!OidIsValid(relation) || !isTempNamespace(get_rel_namespace(relation)))
            continue;
        const char* name = get_rel_name(relation);
        refuse_relation("this session's temporary relation " + in_quotes(name));
    }
    refuse_if_used();
}

void start_executor(QueryDesc* query, int flags) {
    if (OidIsValid(watched_role))
        entry([&] { refuse_in_plan(*query->plannedstmt); });
    (next_start != nullptr ? next_start : standard_ExecutorStart)(query, flags);
}

// The planner calls the functions of a view too, where their arguments are constant.
void access_object(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument) {
    if (access == OAT_FUNCTION_EXECUTE && were_used())
        entry(refuse_if_used);
    if (next_access != nullptr)
        next_access(access, catalog, object, column, argument);
}

void install_hooks() {
    static bool has_hooks = false;
    if (std::exchange(has_hooks, true))
        return;
    for (const int cache : {RELOID, ATTNUM, TYPEOID, CASTSOURCETARGET, AUTHMEMROLEMEM})
        CacheRegisterSyscacheCallback(
            cache, [](Datum, int, uint32) { ++catalog_version; }, 0);
    next_start = std::exchange(ExecutorStart_hook, start_executor);
    next_access = std::exchange(object_access_hook, access_object);
}

// Whether the session has a temporary relation that code of `role` must not use. Throws if it has such a
// type.
bool must_watch(Oid schema, Oid role) {
    install_hooks();
    if (listed_version != catalog_version || listed_for != GetSessionUserId())
        list_objects(schema);
    for (const auto& [type, authors] : types_with_code) {
        if (std::ranges::any_of(authors, [&](Oid author) { return has_privs_of_role(author, role); }))
            continue;
        const char* name = format_type_be_qualified(type);
        throw Error(sqlstate::insufficient_privilege,
                    "code cannot run as role " + name_of(role) + " beside this session's type " + name,
                    "Its checks or casts could run as that role. Drop it before writing to the table.");
    }
    for (const Oid owner : relation_owners)
        if (!has_privs_of_role(owner, role))
            return true;
    return false;
}

} // namespace

Watch watch_for(Oid role) {
    Oid schema = InvalidOid;
    Oid toast_schema = InvalidOid;
    GetTempNamespaceState(&schema, &toast_schema);
    const bool watches = OidIsValid(schema) && call([&] { return must_watch(schema, role); });

    const Watch outer{std::exchange(watched_role, watches ? role : InvalidOid),
                      (MyXactFlags & opened_flag) != 0};
    if (watches)
        MyXactFlags &= ~opened_flag;
    return outer;
}

void restore(Watch outer) noexcept {
    watched_role = outer.role;
    if (outer.had_opened_any)
        MyXactFlags |= opened_flag;
}

bool were_used() {
    return OidIsValid(watched_role) && (MyXactFlags & opened_flag) != 0;
}

void refuse_if_used() {
    if (were_used())
        refuse_relation("this session's temporary relations");
}

} // namespace outbox::pg::temporary_objects
