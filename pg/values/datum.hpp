#pragma once

#include "pg/values/value_writer.hpp"

extern "C" {
#include "catalog/pg_type.h"
#include "utils/array.h"
}

// Datums as C++ views. All of it runs inside pg::call(), and allocates in the current context.
namespace outbox::pg {

inline Datum text_datum(std::string_view text) {
    return PointerGetDatum(cstring_to_text_with_len(text.data(), static_cast<int>(text.size())));
}

// Passes over NULL elements.
template <typename Visit>
void for_each_element(Datum array, Visit visit) {
    ArrayIterator elements = array_create_iterator(DatumGetArrayTypeP(array), 0, nullptr);
    Datum element = 0;
    bool is_null = false;
    while (array_iterate(elements, &element, &is_null))
        if (!is_null)
            visit(element);
}

} // namespace outbox::pg
