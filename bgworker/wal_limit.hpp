#pragma once

#include "bgworker/supervisor.hpp"

namespace outbox {

// Has a stream give up its slot once it holds back more than outbox.max_retained_wal, which takes several
// calls. control/71_wal_limit.sql has the steps. Below the limit it runs no query.
void limit_retained_wal(const Assignment& assignment);

} // namespace outbox
