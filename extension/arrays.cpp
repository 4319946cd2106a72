#include "extension/arrays.hpp"

extern "C" {
#include "catalog/pg_type.h"
#include "utils/array.h"
}

namespace outbox {

std::span<const char*> array_strings(Datum array) {
    ArrayType* elements = DatumGetArrayTypeP(array);
    const auto count = static_cast<std::size_t>(ArrayGetNItems(ARR_NDIM(elements), ARR_DIMS(elements)));
    const std::span strings(static_cast<const char**>(palloc0(count * sizeof(char*))), count);
    ArrayIterator iterator = array_create_iterator(elements, 0, nullptr);
    for (const char*& string : strings) {
        Datum value = 0;
        bool is_null = false;
        if (array_iterate(iterator, &value, &is_null) && !is_null)
            string = ARR_ELEMTYPE(elements) == NAMEOID ? pstrdup(NameStr(*DatumGetName(value)))
                                                       : TextDatumGetCString(value);
    }
    array_free_iterator(iterator);
    return strings;
}

} // namespace outbox
