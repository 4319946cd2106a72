#pragma once

#include "pg/server.hpp"

#include "engine/formats/row_change.hpp"

extern "C" {
#include "access/tupdesc.h"
}

namespace outbox {

// From the catalogs, which may be historic. Throws BadEvent if a name or a label is not valid text.
ColumnShape shape_of_column(TupleDesc descriptor, int index);

} // namespace outbox
