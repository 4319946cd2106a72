#include "pg/catalog/deleted_rows.hpp"

#include <array>
#include <cstring>

#include "pg/values/datum.hpp"

extern "C" {
#include "access/heapam.h"
#include "access/heaptoast.h"
#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "executor/spi.h"
#include "storage/bufmgr.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
}

namespace outbox::pg {
namespace {

enum Column : AttrNumber {
    leaf_column = 1,
    slot_name_column,
    written_by_column,
    relfilenode_column,
    location_column,
    deleted_by_column,
    copied_at_column,
    layout_column,
    tuple_column,
};

// A statement, not a direct write: pg_repack learns of changes by a trigger.
SPIPlanPtr insert_plan() {
    static SPIPlanPtr plan = nullptr;
    if (plan == nullptr) {
        std::array<Oid, tuple_column> types = {OIDOID,  TEXTOID,   XID8OID,      OIDOID,  TIDOID,
                                               XID8OID, PG_LSNOID, INT4ARRAYOID, BYTEAOID};
        SPIPlanPtr prepared =
            SPI_prepare("INSERT INTO outbox._deleted_rows "
                        "VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING",
                        types.size(), types.data());
        if (prepared == nullptr || SPI_keepplan(prepared) != 0)
            elog(ERROR, "could not prepare the statement that keeps a deleted row");
        plan = prepared;
    }
    return plan;
}

int32 layout_of(const FormData_pg_attribute& column) {
    return column.attlen * 256 + column.attalign;
}

Datum layout_of(TupleDesc descriptor) {
    auto* columns = static_cast<Datum*>(palloc(descriptor->natts * sizeof(Datum)));
    for (int i = 0; i < descriptor->natts; ++i)
        columns[i] = Int32GetDatum(layout_of(*TupleDescAttr(descriptor, i)));
    return PointerGetDatum(
        construct_array(columns, descriptor->natts, INT4OID, sizeof(int32), true, TYPALIGN_INT));
}

// No column may be null.
Datum value_of(HeapTuple copy, Relation table, Column column) {
    bool is_null = false;
    return heap_getattr(copy, column, RelationGetDescr(table), &is_null);
}

} // namespace

void store_deleted_row(Relation leaf, HeapTuple row, const char* slot_name) {
    // This also fills in the defaults of columns that were added later, which a rewrite would forget.
    HeapTuple whole = toast_flatten_tuple(row, RelationGetDescr(leaf));
    std::array<Datum, tuple_column> values = {
        ObjectIdGetDatum(RelationGetRelid(leaf)),
        CStringGetTextDatum(slot_name),
        UInt64GetDatum(raw_xmin(row->t_data, next_xid())),
        ObjectIdGetDatum(leaf->rd_rel->relfilenode),
        PointerGetDatum(&row->t_self),
        UInt64GetDatum(U64FromFullTransactionId(GetTopFullTransactionId())),
        UInt64GetDatum(GetXLogInsertRecPtr()),
        layout_of(RelationGetDescr(leaf)),
        text_datum({reinterpret_cast<const char*>(whole->t_data), whole->t_len}),
    };
    const int result = SPI_execute_plan(insert_plan(), values.data(), nullptr, false, 0);
    if (result < 0)
        elog(ERROR, "could not keep a deleted row: %s", SPI_result_code_string(result));
}

DeletedRows DeletedRows::open(const char* slot_name) {
    DeletedRows rows;
    const Oid schema = get_namespace_oid("outbox", false);
    rows.table_ = table_open(get_relname_relid("_deleted_rows", schema), AccessShareLock);
    rows.index_ = get_relname_relid("_deleted_rows_pkey", schema);
    rows.slot_name_ = CStringGetTextDatum(slot_name);
    return rows;
}

void DeletedRows::close() const {
    table_close(table_, AccessShareLock);
}

SysScanDesc DeletedRows::begin_scan(Oid leaf, Snapshot snapshot) const {
    auto* keys = static_cast<ScanKey>(palloc(2 * sizeof(ScanKeyData)));
    ScanKeyInit(&keys[0], leaf_column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(leaf));
    ScanKeyInit(&keys[1], slot_name_column, BTEqualStrategyNumber, F_TEXTEQ, slot_name_);
    return systable_beginscan(table_, index_, OidIsValid(index_), snapshot, 2, keys);
}

bool DeletedRows::has_any(Oid leaf, Snapshot snapshot) const {
    SysScanDesc scan = begin_scan(leaf, snapshot);
    const bool found = systable_getnext(scan) != nullptr;
    systable_endscan(scan);
    return found;
}

// An event trigger removes the copies before a column is converted, but a superuser can disable it.
bool DeletedRows::fits(HeapTuple copy, Relation leaf) const {
    TupleDesc descriptor = RelationGetDescr(leaf);
    bool is_same = true;
    int index = 0;
    for_each_element(value_of(copy, table_, layout_column), [&](Datum column) {
        is_same &= index < descriptor->natts &&
                   layout_of(*TupleDescAttr(descriptor, index++)) == DatumGetInt32(column);
    });
    return is_same;
}

DeletedRow DeletedRows::read(HeapTuple copy) const {
    const std::string_view bytes = varlena_bytes(value_of(copy, table_, tuple_column));
    auto* memory = static_cast<char*>(palloc(HEAPTUPLESIZE + bytes.size()));
    auto* tuple = reinterpret_cast<HeapTuple>(memory);
    tuple->t_len = static_cast<uint32>(bytes.size());
    tuple->t_self = *reinterpret_cast<ItemPointer>(DatumGetPointer(value_of(copy, table_, location_column)));
    tuple->t_tableOid = DatumGetObjectId(value_of(copy, table_, leaf_column));
    tuple->t_data = static_cast<HeapTupleHeader>(memcpy(memory + HEAPTUPLESIZE, bytes.data(), bytes.size()));
    return {.tuple = tuple,
            .relfilenode = DatumGetObjectId(value_of(copy, table_, relfilenode_column)),
            .deleted_by = DatumGetUInt64(value_of(copy, table_, deleted_by_column)),
            .copied_at = DatumGetUInt64(value_of(copy, table_, copied_at_column)),
            .address = copy->t_self};
}

DeletedRow DeletedRows::fetch(Relation leaf, ItemPointerData address, Snapshot snapshot) const {
    HeapTupleData copy;
    copy.t_self = address;
    ::Buffer page = InvalidBuffer;
    if (ItemPointerGetBlockNumber(&address) >= RelationGetNumberOfBlocks(table_) ||
        !heap_fetch(table_, snapshot, &copy, &page, false))
        return {};
    const bool is_ours = DatumGetObjectId(value_of(&copy, table_, leaf_column)) == RelationGetRelid(leaf);
    const DeletedRow row = is_ours && fits(&copy, leaf) ? read(&copy) : DeletedRow{};
    ReleaseBuffer(page);
    return row;
}

} // namespace outbox::pg
