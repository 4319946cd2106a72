#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/pg_list.h"
}

namespace outbox {

// Refuses to empty an outbox, or a partition of one, whose rows a stream may yet have to read. Used inside
// pg::call().
void guard_truncate(const List* tables);

} // namespace outbox
