#include "pg/catalog/extension_version.hpp"

#include "pg/catalog/registry.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/rel.h"
#include "utils/syscache.h"
}

namespace outbox::pg {
namespace {

struct Extension {
    Oid oid = InvalidOid;
    std::string version;
};

Extension cached;
std::uint64_t invalidations = 1;
std::uint64_t invalidations_when_cached = 0;

void read_extension(Extension& out) {
    ScanKeyData key;
    ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ,
                CStringGetDatum("pg_outbox"));
    Relation catalog = table_open(ExtensionRelationId, AccessShareLock);
    SysScanDesc scan = systable_beginscan(catalog, ExtensionNameIndexId, true, nullptr, 1, &key);
    if (HeapTuple row = systable_getnext(scan)) {
        bool is_null = false;
        const Datum version =
            heap_getattr(row, Anum_pg_extension_extversion, RelationGetDescr(catalog), &is_null);
        out.oid = reinterpret_cast<Form_pg_extension>(GETSTRUCT(row))->oid;
        out.version = TextDatumGetCString(version);
    }
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
}

const Extension& find_extension() {
    if (invalidations_when_cached == invalidations)
        return cached;

    // A change to pg_extension sends no invalidation before PostgreSQL 18. But creating, updating or
    // dropping this extension always changes functions.
    static bool is_watching = false;
    if (!std::exchange(is_watching, true))
        call([] {
            CacheRegisterSyscacheCallback(
                PROCOID, [](Datum, int, uint32) { ++invalidations; }, 0);
        });

    const std::uint64_t invalidations_before = invalidations;
    Extension found;
    call([&] { read_extension(found); });
    cached = std::move(found);
    invalidations_when_cached = invalidations_before;
    return cached;
}

} // namespace

const std::string& extension_version() {
    return find_extension().version;
}

bool extension_is_current() {
    const Extension& extension = find_extension();
    return extension.version == PG_OUTBOX_VERSION &&
           !(creating_extension && CurrentExtensionObject == extension.oid);
}

const char* version_obstacle() {
    const std::string& version = extension_version();
    if (version.empty() || version == PG_OUTBOX_VERSION)
        return nullptr;
    return call([&] {
        return psprintf("the library is version %s, but this database has the SQL of version %s: "
                        "run ALTER EXTENSION pg_outbox UPDATE",
                        PG_OUTBOX_VERSION, version.c_str());
    });
}

void make_way_for_update() {
    if (extension_is_current())
        return;
    if (const Oid registry = find_registry(); OidIsValid(registry))
        call([&] { LockRelationOid(registry, AccessShareLock); });
}

} // namespace outbox::pg
