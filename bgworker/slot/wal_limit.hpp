#pragma once

#include "bgworker/scheduler/supervisor.hpp"

namespace outbox {

// Has a stream give up its slot once it holds back more than outbox.max_retained_wal, which takes several
// calls. control/streams/wal_limit.sql has the steps. Below the limit it runs no query.
void limit_retained_wal(const Assignment& assignment);

} // namespace outbox
