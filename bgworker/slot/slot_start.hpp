#pragma once

#include "pg/boundary.hpp"

extern "C" {
#include "access/xlogreader.h"
}

namespace outbox::slot {

// The moment from which the slot in use decodes, for a reader that has just found the slot's start.
// SnapBuildInitialSnapshot() says the same, but fails if more transaction ids are running or aborted than the
// server has processes, which one transaction with many savepoints is enough for.
pg::Boundary start_boundary(XLogReaderState* reader);

} // namespace outbox::slot
