#include "pg/internals/surviving_toast.hpp"

#include <cstring>

extern "C" {
#include "access/detoast.h"
#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_class.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
}

namespace outbox::pg {
namespace {

// Decoding knows a relation as it was at the change. This asks today's catalog.
bool still_has_its_file(Relation relation) {
    ScanKeyData key;
    ScanKeyInit(&key, Anum_pg_class_oid, BTEqualStrategyNumber, F_OIDEQ,
                ObjectIdGetDatum(RelationGetRelid(relation)));
    Relation catalog = table_open(RelationRelationId, AccessShareLock);
    InvalidateCatalogSnapshot();
    Snapshot today = RegisterSnapshot(GetNonHistoricCatalogSnapshot(RelationRelationId));
    SysScanDesc scan = systable_beginscan(catalog, ClassOidIndexId, true, today, 1, &key);
    HeapTuple tuple = systable_getnext(scan);
    const auto* row = tuple != nullptr ? reinterpret_cast<Form_pg_class>(GETSTRUCT(tuple)) : nullptr;
    const bool is_same = row != nullptr && row->relfilenode == relation->rd_rel->relfilenode &&
                         row->reltablespace == relation->rd_rel->reltablespace;
    systable_endscan(scan);
    UnregisterSnapshot(today);
    // It would hold back vacuum for as long as the consumer stalls.
    InvalidateCatalogSnapshot();
    table_close(catalog, AccessShareLock);
    return is_same;
}

// It never waits: the holder of the lock may itself be waiting for this slot, as its synchronous standby.
template <typename Use>
void with_unchanged(Oid oid, Use use) {
    if (!ConditionalLockRelationOid(oid, AccessShareLock))
        return;
    if (Relation relation = RelationIdGetRelation(oid)) {
        if (still_has_its_file(relation))
            use(relation);
        RelationClose(relation);
    }
    UnlockRelationOid(oid, AccessShareLock);
}

// Unlike the server's own fetch, it takes a missing chunk for an answer rather than for corruption.
bool read_chunks(Relation toast, Relation index, Oid value, char* out, std::size_t size) {
    constexpr AttrNumber id_column = 1;
    constexpr AttrNumber data_column = 3;
    ScanKeyData key;
    ScanKeyInit(&key, id_column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(value));
    SysScanDesc scan = systable_beginscan_ordered(toast, index, SnapshotAny, 1, &key);
    std::size_t found = 0;
    while (HeapTuple tuple = systable_getnext_ordered(scan, ForwardScanDirection)) {
        bool is_null = false;
        const char* chunk =
            DatumGetPointer(heap_getattr(tuple, data_column, RelationGetDescr(toast), &is_null));
        const std::size_t length = VARSIZE_ANY_EXHDR(chunk);
        if (found + length <= size)
            std::memcpy(out + found, VARDATA_ANY(chunk), length);
        found += length;
    }
    systable_endscan_ordered(scan);
    return found == size;
}

} // namespace

std::optional<Datum> fetch_surviving_toast(Datum pointer) {
    varatt_external external{};
    std::memcpy(&external, VARDATA_EXTERNAL(DatumGetPointer(pointer)), sizeof external);
    const std::size_t size = VARATT_EXTERNAL_GET_EXTSIZE(external);
    auto* value = static_cast<varlena*>(palloc(size + VARHDRSZ));
    if (VARATT_EXTERNAL_IS_COMPRESSED(external))
        SET_VARSIZE_COMPRESSED(value, size + VARHDRSZ);
    else
        SET_VARSIZE(value, size + VARHDRSZ);

    bool is_whole = false;
    with_unchanged(external.va_toastrelid, [&](Relation toast) {
        List* indexes = RelationGetIndexList(toast);
        for (int i = 0; i < list_length(indexes) && !is_whole; ++i)
            with_unchanged(list_nth_oid(indexes, i), [&](Relation index) {
                is_whole = index->rd_index->indisvalid &&
                           read_chunks(toast, index, external.va_valueid, VARDATA(value), size);
            });
    });
    return is_whole ? std::optional(PointerGetDatum(value)) : std::nullopt;
}

} // namespace outbox::pg
