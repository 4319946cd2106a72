#include "decoder/rows/deformed_row.hpp"

#include "pg/internals/surviving_toast.hpp"

extern "C" {
#include "utils/lsyscache.h"
}

namespace outbox {

void DeformedRow::deform(HeapTuple tuple, TupleDesc descriptor, bool from_wal, HeapTuple old_tuple) {
    absent.clear();
    heap_deform_tuple(tuple, descriptor, values.data(), nulls.data());
    if (!from_wal || !HeapTupleHasExternal(tuple))
        return;

    for (int i = 0; i < descriptor->natts; ++i) {
        const FormData_pg_attribute* attribute = TupleDescAttr(descriptor, i);
        if (nulls[i] || attribute->attisdropped || attribute->attlen != -1 ||
            !VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(values[i])))
            continue;
        nulls[i] = true;
        if (old_tuple != nullptr)
            values[i] = heap_getattr(old_tuple, i + 1, descriptor, &nulls[i]);
        if (nulls[i])
            absent.push_back(i);
    }
}

void DeformedRow::fetch_absent(HeapTuple tuple, TupleDesc descriptor) {
    for (const int i : absent) {
        bool is_null = false;
        const std::optional<Datum> value =
            pg::fetch_surviving_toast(heap_getattr(tuple, i + 1, descriptor, &is_null));
        values[i] = value.value_or(0);
        nulls[i] = !value;
    }
    std::erase_if(absent, [&](int i) { return !nulls[i]; });
}

void DeformedRow::print(Buffer& out, TupleDesc descriptor, std::optional<int> only) const {
    for (int i = 0; i < descriptor->natts; ++i) {
        const FormData_pg_attribute* attribute = TupleDescAttr(descriptor, i);
        if (nulls[i] || attribute->attisdropped || only.value_or(i) != i)
            continue;
        Oid output = InvalidOid;
        bool is_varlena = false;
        getTypeOutputInfo(attribute->atttypid, &output, &is_varlena);
        if (!only)
            out.append('|');
        out.append(OidOutputFunctionCall(output, values[i]));
    }
}

} // namespace outbox
