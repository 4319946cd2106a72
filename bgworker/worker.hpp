#pragma once

#include "pg/guard.hpp"

#include <chrono>

#include "common/error.hpp"

extern "C" {
#include "postmaster/bgworker.h"
}

// What the launcher, the schedulers and the relays have in common.
struct WaitEventSet;

namespace outbox::worker {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

BackgroundWorker describe(const char* function, const char* type, const std::string& name);

// A worker that this process has asked the postmaster for. Its start and its exit set our latch.
class Child {
public:
    // False if no background worker is free.
    bool start(BackgroundWorker description, Oid database);
    bool is_running() const;
    void terminate() const;

private:
    std::shared_ptr<BackgroundWorkerHandle> handle_;
};

// As the bootstrap superuser, with settings that no database owner can change. SIGTERM ends the process.
void connect(Oid database);
// What synchronous_commit was for this database, before connect() made it local.
const std::string& configured_synchronous_commit();

// From now on SIGTERM raises an error instead, so that the process can unwind and save its progress.
void unwind_on_terminate();
// Ends the process, whatever it is doing, unless cancel_deadline() comes first.
void set_deadline(Milliseconds from_now);
void cancel_deadline();
// After unwinding: further requests to stop change nothing.
void finish_undisturbed();

// Thrown to end a relay for a reason that is no fault. Through decoding, it travels as a cancellation.
struct Stop : Error {
    Stop();
};

// Also reloads the configuration files when asked to.
void check_interrupts();
// Until the latch is set or the timeout passes.
void wait(Milliseconds timeout);

// Like wait(), but a socket ends it too. WaitLatchOrSocket() would take five more system calls each time.
class SocketWait {
public:
    explicit SocketWait(pgsocket socket);
    SocketWait(const SocketWait&) = delete;
    SocketWait& operator=(const SocketWait&) = delete;
    ~SocketWait();

    void wait(Milliseconds timeout, int socket_events) const;

private:
    ::WaitEventSet* set_ = nullptr;
    int socket_position_ = 0;
};

// A worker gives up a lock wait well before the deadlock detector would pick a victim, which might be
// a user. False if that happened; the transaction is then rolled back.
bool try_transaction(const std::function<void()>& body);
// Runs `body` again until it gets its locks.
void transaction(const std::function<void()>& body);
// Likewise, but read-only and under one snapshot: no commit falls between two of its queries.
void read_transaction(const std::function<void()>& body);

// Inside a handler: rolls back, and gives the error's message and hint. Empty if it only meant "stop".
std::string recover();

// Inside a transaction.
bool is_installed();
// Likewise. The extension has another version than the library, so a worker must run none of its SQL, and
// leave its slots alone. The log is told once.
bool awaits_update();

} // namespace outbox::worker
