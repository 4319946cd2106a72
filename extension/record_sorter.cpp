#include "extension/record_sorter.hpp"

#include "pg/values/datum.hpp"

extern "C" {
#include "utils/typcache.h"
}

namespace outbox {

RecordSorter::RecordSorter() {
    TupleDesc row = CreateTemplateTupleDesc(1);
    AttrNumber column = 1;
    TupleDescInitEntry(row, column, nullptr, BYTEAOID, -1, 0);
    input_ = MakeSingleTupleTableSlot(row, &TTSOpsVirtual);
    output_ = MakeSingleTupleTableSlot(row, &TTSOpsMinimalTuple);
    Oid less = lookup_type_cache(BYTEAOID, TYPECACHE_LT_OPR)->lt_opr;
    Oid collation = InvalidOid;
    bool nulls_first = false;
    sorter_ = tuplesort_begin_heap(row, 1, &column, &less, &collation, &nulls_first, work_mem, nullptr,
                                   TUPLESORT_NONE);
}

void RecordSorter::add(std::string_view record) {
    ExecClearTuple(input_);
    input_->tts_values[0] = pg::text_datum(record);
    input_->tts_isnull[0] = false;
    tuplesort_puttupleslot(sorter_, ExecStoreVirtualTuple(input_));
    pfree(DatumGetPointer(input_->tts_values[0]));
}

std::optional<std::string_view> RecordSorter::next() {
    CHECK_FOR_INTERRUPTS();
    if (!std::exchange(is_sorted_, true))
        tuplesort_performsort(sorter_);
    if (!tuplesort_gettupleslot(sorter_, true, false, output_, nullptr)) {
        tuplesort_end(sorter_);
        return std::nullopt;
    }
    bool is_null = false;
    return pg::varlena_bytes(slot_getattr(output_, 1, &is_null));
}

} // namespace outbox
