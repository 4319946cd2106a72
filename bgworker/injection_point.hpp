#pragma once

namespace outbox::worker {

// Lets a race test hold this worker here while it commits something: see test/harness/races.py.
//
// It does nothing unless the server was started with PG_OUTBOX_INJECTION_POINTS, which names a folder, in its
// environment. The worker then waits for as long as that folder has a file "<database OID>.<name>", and adds
// its pid to that file. It keeps its transaction, snapshot and locks meanwhile, and can still be stopped.
//
// The server's own injection points need version 17 and a special build. A lock would not do either: any role
// can take an advisory one, and a worker gives up a lock wait after 200 ms and starts its transaction again.
void injection_point(const char* name);

} // namespace outbox::worker
