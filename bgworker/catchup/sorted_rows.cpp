#include "bgworker/catchup/sorted_rows.hpp"

#include <algorithm>
#include <array>

#include "common/error.hpp"
#include "common/spelling.hpp"

extern "C" {
#include "access/detoast.h"
#include "access/heapam.h"
#include "access/tableam.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/tuptable.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/datum.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"
}

namespace outbox {
namespace {

// The columns of what is sorted. The first four are the order.
enum SortColumn : int {
    key_column,
    xmin_column,
    leaf_column,
    location_column,
    past_cursor_column,
    copy_column,
    create_column,
    remove_column,
    sort_columns
};
constexpr int sort_keys = 4;

std::uint64_t location_of(const ItemPointerData& pointer) {
    auto copy = pointer;
    return std::uint64_t{ItemPointerGetBlockNumber(&copy)} << 16 | ItemPointerGetOffsetNumber(&copy);
}

ItemPointerData pointer_to(std::uint64_t location) {
    ItemPointerData pointer;
    ItemPointerSet(&pointer, location >> 16, location & 0xFFFF);
    return pointer;
}

HeapTuple copy_row(Relation table, std::uint64_t location, Snapshot snapshot) {
    HeapTupleData tuple;
    tuple.t_self = pointer_to(location);
    ::Buffer page = InvalidBuffer;
    if (!heap_fetch(table, snapshot, &tuple, &page, false))
        elog(ERROR, "row of \"%s\" vanished under its snapshot", RelationGetRelationName(table));
    HeapTuple copy = heap_copytuple(&tuple);
    ReleaseBuffer(page);
    return copy;
}

// The row as if the deleting transaction had inserted it. A selection then judges the delete as it does a
// row.
HeapTuple as_written_by_deleter(const pg::DeletedRow& row) {
    HeapTuple tuple = heap_copytuple(row.tuple);
    tuple->t_data->t_infomask &= ~(HEAP_XMIN_FROZEN | HEAP_UPDATED);
    HeapTupleHeaderSetXmin(tuple->t_data, static_cast<TransactionId>(row.deleted_by));
    return tuple;
}

Oid less_than_operator(Oid type) {
    return lookup_type_cache(type, TYPECACHE_LT_OPR)->lt_opr;
}

const OutboxColumn* key_of(const OutboxTable& table) {
    const std::optional<OutboxColumn>& column = table.order ? table.order : table.time;
    return column && OidIsValid(pg::call([&] { return less_than_operator(column->type); })) ? &*column
                                                                                            : nullptr;
}

// LockHasWaiters() would crash on a fast-path lock, as ours usually is.
bool has_exclusive_waiter(Oid relation) {
    LOCKTAG tag;
    SET_LOCKTAG_RELATION(tag, MyDatabaseId, relation);
    if (LockWaiterCount(&tag) < 2)
        return false;
    const LockData* status = GetLockStatusData();
    return std::any_of(status->locks, status->locks + status->nelements, [&](const LockInstanceData& lock) {
        return lock.waitLockMode == AccessExclusiveLock && memcmp(&lock.locktag, &tag, sizeof tag) == 0;
    });
}

void serialize(std::string& bytes, Datum value, bool is_null, const FormData_pg_attribute& type) {
    bytes.resize(datumEstimateSpace(value, is_null, type.attbyval, type.attlen));
    char* out = bytes.data();
    datumSerialize(value, is_null, type.attbyval, type.attlen, &out);
}

} // namespace

SortedRows::SortedRows(std::span<ScanLeaf> leaves, const std::string& slot_name, bool needs_rows) {
    // Locks come before the snapshot: a rewrite in between would hide every row.
    pg::call([&] {
        for (const ScanLeaf& leaf : leaves)
            LockRelationOid(leaf.leaf, AccessShareLock);
        deleted_ = pg::DeletedRows::open(slot_name.c_str());
        PopActiveSnapshot();
        PushActiveSnapshot(GetTransactionSnapshot());
        snapshot_ = GetActiveSnapshot();
    });
    next_xid_ = pg::next_xid();
    oldest_running_ = pg::widen(snapshot_->xmin, next_xid_);

    const Oid registry = pg::find_registry();
    for (ScanLeaf& leaf : leaves)
        open(leaf, registry, needs_rows);
    if (open_.empty())
        return;
    pg::call([&] { begin_sort(); });
    for (std::size_t index = 0; index < open_.size(); ++index)
        add_rows(static_cast<int>(index));
    pg::call([&] { tuplesort_performsort(sort_); });
}

void SortedRows::open(ScanLeaf& leaf, Oid registry, bool needs_rows) {
    Relation relation = pg::call([&] { return try_table_open(leaf.leaf, NoLock); });
    if (relation == nullptr)
        return;
    const bool has_rows =
        relation->rd_rel->relkind == RELKIND_RELATION && pg::call([&] {
            return RelationGetNumberOfBlocks(relation) > 0 || deleted_.has_any(leaf.leaf, snapshot_);
        });
    const auto registration = has_rows ? pg::find_registration(registry, leaf.leaf) : std::nullopt;
    if (!registration || !(registration->inserts || (registration->deletes && !registration->cdc))) {
        pg::call([&] { table_close(relation, AccessShareLock); });
        return;
    }
    if (relation->rd_tableam != GetHeapamTableAmRoutine())
        throw Error(sqlstate::feature_not_supported,
                    "outbox " + in_quotes(RelationGetRelationName(relation)) + " is not a heap table");

    auto table = std::make_unique<OutboxTable>(relation, *registration, needs_rows);
    const OutboxColumn* key = key_of(*table);
    if (!open_.empty() && (key != nullptr ? key->type : InvalidOid) !=
                              (open_[0].key != nullptr ? open_[0].key->type : InvalidOid))
        throw Error(sqlstate::not_in_prerequisite_state,
                    "outbox " + in_quotes(table->table_name) + " has an order column of an unexpected type");

    std::string layout = std::to_string(relation->rd_rel->relfilenode);
    if (key != nullptr)
        layout += " " + std::to_string(key->index) + " " + std::to_string(key->type) + " " +
                  std::to_string(TupleDescAttr(RelationGetDescr(relation), key->index)->attcollation);
    if (leaf.cursor.layout != layout) {
        leaf.cursor = {};
        leaf.cursor.layout = layout;
    }
    open_.push_back({&leaf, relation, std::move(table), key});
}

void SortedRows::begin_sort() {
    const OpenLeaf& first = open_.front();
    const Oid key_type = first.key != nullptr ? first.key->type : INT8OID;
    const Oid collation =
        first.key != nullptr ? TupleDescAttr(RelationGetDescr(first.relation), first.key->index)->attcollation
                             : InvalidOid;

    TupleDesc descriptor = CreateTemplateTupleDesc(sort_columns);
    for (int column = 0; column < sort_columns; ++column)
        TupleDescInitEntry(descriptor, static_cast<AttrNumber>(column + 1), "",
                           column == key_column ? key_type : INT8OID, -1, 0);
    input_ = MakeSingleTupleTableSlot(descriptor, &TTSOpsVirtual);
    output_ = MakeSingleTupleTableSlot(descriptor, &TTSOpsMinimalTuple);

    std::array<AttrNumber, sort_keys> columns = {1, 2, 3, 4};
    std::array<Oid, sort_keys> operators = {less_than_operator(key_type), Int8LessOperator, Int8LessOperator,
                                            Int8LessOperator};
    std::array<Oid, sort_keys> collations = {collation};
    std::array<bool, sort_keys> nulls_first{};
    sort_ = tuplesort_begin_heap(descriptor, sort_keys, columns.data(), operators.data(), collations.data(),
                                 nulls_first.data(), work_mem, nullptr, TUPLESORT_NONE);

    key_order_.ssup_cxt = CurrentMemoryContext;
    key_order_.ssup_collation = collation;
    PrepareSortSupportFromOrderingOp(operators[0], &key_order_);
}

void SortedRows::add_rows(int index) {
    const OpenLeaf& open = open_[index];
    const ScanCursor& cursor = open.leaf->cursor;
    const pg::Memory row_memory("pg_outbox row");
    pg::call([&] {
        NullableDatum last_key{0, true};
        char* stored_key = const_cast<char*>(cursor.last.key.data());
        if (cursor.has_started)
            last_key.value = datumRestore(&stored_key, &last_key.isnull);

        if (open.leaf->sends_deleted_rows)
            deleted_.for_each(open.relation, snapshot_, row_memory.get(),
                              [&](const pg::DeletedRow& row) { add_deleted_row(index, row, last_key); });
        if (!open.table->publishes(Op::create))
            return;

        TableScanDesc scan = table_beginscan(open.relation, snapshot_, 0, nullptr);
        while (HeapTuple tuple = heap_getnext(scan, ForwardScanDirection)) {
            MemoryContext outer = MemoryContextSwitchTo(row_memory.get());
            if (open.leaf->selects({*open.table, open.relation, tuple, next_xid_}))
                add_row(index, tuple, {.location = location_of(tuple->t_self)}, last_key);
            MemoryContextSwitchTo(outer);
            MemoryContextReset(row_memory.get());
        }
        table_endscan(scan);
    });
}

// It sorts where the row did, so a cursor holds whether a pass finds the row or its copy.
void SortedRows::add_deleted_row(int index, const pg::DeletedRow& row, NullableDatum last_key) {
    const OpenLeaf& open = open_[index];
    const auto is_selected = [&](HeapTuple tuple) {
        return open.leaf->selects({*open.table, open.relation, tuple, next_xid_});
    };
    // A rewrite has given its location to another row, perhaps of the same transaction.
    constexpr std::uint64_t beyond_all_pages = std::uint64_t{1} << 62;
    const Source source{row.relfilenode == open.relation->rd_rel->relfilenode
                            ? location_of(row.tuple->t_self)
                            : beyond_all_pages | row.copied_at,
                        location_of(row.address), open.table->publishes(Op::create) && is_selected(row.tuple),
                        open.table->publishes(Op::remove) && is_selected(as_written_by_deleter(row))};
    if (source.gives_create || source.gives_remove)
        add_row(index, row.tuple, source, last_key);
}

void SortedRows::add_row(int index, HeapTuple tuple, Source source, NullableDatum last_key) {
    const OpenLeaf& open = open_[index];
    const ScanCursor& cursor = open.leaf->cursor;
    const RowVersion version{pg::raw_xmin(tuple->t_data, next_xid_), source.location};
    if (cursor.ahead.contains(version))
        return;

    NullableDatum key{0, true};
    if (open.key != nullptr)
        key.value = heap_getattr(tuple, open.key->index + 1, RelationGetDescr(open.relation), &key.isnull);
    if (!key.isnull && TupleDescAttr(input_->tts_tupleDescriptor, key_column)->attlen == -1)
        key.value = PointerGetDatum(PG_DETOAST_DATUM(key.value));

    const int order = cursor.has_started ? ApplySortComparator(key.value, key.isnull, last_key.value,
                                                               last_key.isnull, &key_order_)
                                         : 1;
    const bool is_past_cursor = order > 0 || (order == 0 && version > cursor.last.version);
    const bool may_have_moved =
        (tuple->t_data->t_infomask & HEAP_UPDATED) != 0 && version.xmin >= cursor.moved_since;
    if (!is_past_cursor && !may_have_moved)
        return;

    ExecClearTuple(input_);
    std::fill_n(input_->tts_isnull, sort_columns, false);
    input_->tts_values[key_column] = key.value;
    input_->tts_isnull[key_column] = key.isnull;
    input_->tts_values[xmin_column] = UInt64GetDatum(version.xmin);
    input_->tts_values[leaf_column] = Int64GetDatum(index);
    input_->tts_values[location_column] = UInt64GetDatum(version.location);
    input_->tts_values[past_cursor_column] = Int64GetDatum(is_past_cursor ? 1 : 0);
    input_->tts_values[copy_column] = UInt64GetDatum(source.copy);
    input_->tts_values[create_column] = Int64GetDatum(source.gives_create ? 1 : 0);
    input_->tts_values[remove_column] = Int64GetDatum(source.gives_remove ? 1 : 0);
    tuplesort_puttupleslot(sort_, ExecStoreVirtualTuple(input_));
    ++rows_left_;
}

std::optional<SortedRows::Row> SortedRows::next() {
    const bool is_second_event = owes_remove_;
    if (!is_second_event && (sort_ == nullptr || !pg::call([&] {
                                 return tuplesort_gettupleslot(sort_, true, false, output_, nullptr);
                             })))
        return std::nullopt;
    pg::call([&] { slot_getallattrs(output_); });
    const Datum* values = output_->tts_values;
    const auto flag = [&](SortColumn column) { return DatumGetInt64(values[column]) != 0; };
    const bool is_create = flag(create_column) && !is_second_event;
    owes_remove_ = is_create && flag(remove_column);

    const OpenLeaf& open = open_[DatumGetInt64(values[leaf_column])];
    Row row{.leaf = *open.leaf,
            .table = *open.table,
            .descriptor = RelationGetDescr(open.relation),
            .file = open.relation->rd_rel->relfilenode,
            .tuple = nullptr,
            .change = is_create ? Op::create : Op::remove,
            .place = {{}, {DatumGetUInt64(values[xmin_column]), DatumGetUInt64(values[location_column])}},
            .ends_row = !owes_remove_,
            .is_past_cursor = flag(past_cursor_column),
            .is_last = !owes_remove_ && --rows_left_ == 0};
    pg::call([&] {
        serialize(row.place.key, values[key_column], output_->tts_isnull[key_column],
                  *TupleDescAttr(output_->tts_tupleDescriptor, key_column));
        row.tuple = flag(copy_column)
                        ? deleted_.fetch(pointer_to(DatumGetUInt64(values[copy_column])), snapshot_).tuple
                        : copy_row(open.relation, row.place.version.location, snapshot_);
    });
    return row;
}

bool SortedRows::is_in_the_way() const {
    return pg::call([&] {
        return std::any_of(open_.begin(), open_.end(), [](const OpenLeaf& open) {
            return has_exclusive_waiter(RelationGetRelid(open.relation));
        });
    });
}

void SortedRows::close() {
    pg::call([&] {
        if (sort_ != nullptr)
            tuplesort_end(sort_);
        deleted_.close();
        for (const OpenLeaf& open : open_)
            table_close(open.relation, AccessShareLock);
    });
}

} // namespace outbox
