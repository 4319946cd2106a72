#include "bgworker/worker.hpp"

#include <algorithm>
#include <csignal>

#include "common/error.hpp"
#include "common/spelling.hpp"
#include "pg/compat.hpp"
#include "pg/query.hpp"
#include "pg/report.hpp"
#include "pg/values/encoding.hpp"

extern "C" {
#include "access/xact.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/timeout.h"
}

namespace outbox::worker {
namespace {

constexpr std::pair<const char*, const char*> forced_settings[] = {
    {"search_path", "pg_catalog, pg_temp"},
    {"role", "none"},
    {"default_transaction_isolation", "read committed"},
    {"default_transaction_read_only", "off"},
    {"synchronous_commit", "local"},
    {"lock_timeout", "0"},
    {"transaction_timeout", "0"},
    {"exit_on_error", "off"},
    {"row_security", "off"},
    {"jit", "off"},
    {"max_parallel_workers_per_gather", "0"},
    {"standard_conforming_strings", "on"},
    {"array_nulls", "on"},
    {"transform_null_equals", "off"},
    {"quote_all_identifiers", "off"},
    {"DateStyle", "ISO, MDY"},
    {"TimeZone", "UTC"},
    // Newer minor versions refuse any plugin that is not listed here.
    {"output_plugin_libraries", "pg_outbox"},
};

std::string synchronous_commit_at_start;

volatile sig_atomic_t stop_requested = false;
volatile sig_atomic_t finishing = false;

void request_stop(SIGNAL_ARGS) {
    const int saved_errno = errno;
    (void)postgres_signal_arg;
    if (!finishing) {
        stop_requested = true;
        QueryCancelPending = true;
        InterruptPending = true;
        SetLatch(MyLatch);
    }
    errno = saved_errno;
}

TimeoutId deadline_timeout() {
    static const TimeoutId id = RegisterTimeout(USER_TIMEOUT, [] { die(SIGALRM); });
    return id;
}

// Decoding fills the catalog caches with the past, and an ordinary transaction with the present.
// Either reading the other's entries corrupts data.
void separate_from_decoding() {
    if (MyReplicationSlot != nullptr)
        InvalidateSystemCaches();
}

void roll_back() {
    HOLD_INTERRUPTS();
    LWLockReleaseAll();
    ConditionVariableCancelSleep();
    pgstat_report_wait_end();
    AbortOutOfAnyTransaction();
    MemoryContextSwitchTo(TopMemoryContext);
    separate_from_decoding();
    pgstat_report_activity(STATE_IDLE, nullptr);
    RESUME_INTERRUPTS();
}

// DROP EXTENSION has committed while a statement was waiting for its lock.
bool is_from_dropped_extension(int code) {
    if (ERRCODE_TO_CATEGORY(code) != ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION &&
        code != ERRCODE_UNDEFINED_SCHEMA)
        return false;
    bool is_dropped = false;
    transaction([&] { is_dropped = !is_installed(); });
    return is_dropped;
}

std::string with_hint(const char* message, const char* hint) {
    return hint == nullptr || *hint == '\0' ? message : std::string(message) + ". " + hint;
}

enum class Access : std::uint8_t { read_write, one_snapshot };

bool attempt(Access access, const std::function<void()>& body) {
    MemoryContext outer = CurrentMemoryContext;
    bool committed = true;
    try {
        pg::call([&] {
            separate_from_decoding();
            SetCurrentStatementStartTimestamp();
            StartTransactionCommand();
            if (access == Access::one_snapshot) {
                XactIsoLevel = XACT_REPEATABLE_READ;
                XactReadOnly = true;
            }
            pgstat_report_activity(STATE_RUNNING, nullptr);
            set_config_option("lock_timeout", "200ms", PGC_SUSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0,
                              false);
            PushActiveSnapshot(GetTransactionSnapshot());
        });
        body();
        pg::call([] {
            PopActiveSnapshot();
            CommitTransactionCommand();
            separate_from_decoding();
            pgstat_report_activity(STATE_IDLE, nullptr);
        });
    } catch (const pg::ServerError& error) {
        if (error.data()->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE)
            throw;
        pg::call(roll_back);
        committed = false;
    }
    MemoryContextSwitchTo(outer);
    return committed;
}

} // namespace

Stop::Stop() : Error(sqlstate::query_canceled, "the relay is stopping") {
    stop_requested = true;
}

BackgroundWorker describe(const char* function, const char* type, const std::string& name) {
    BackgroundWorker description{};
    description.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION;
    description.bgw_start_time = BgWorkerStart_RecoveryFinished;
    description.bgw_restart_time = BGW_NEVER_RESTART;
    strlcpy(description.bgw_library_name, "pg_outbox", sizeof description.bgw_library_name);
    strlcpy(description.bgw_function_name, function, sizeof description.bgw_function_name);
    strlcpy(description.bgw_type, type, sizeof description.bgw_type);
    strlcpy(description.bgw_name, name.c_str(), sizeof description.bgw_name);
    return description;
}

bool Child::start(BackgroundWorker description, Oid database) {
    description.bgw_main_arg = ObjectIdGetDatum(database);
    description.bgw_notify_pid = MyProcPid;
    BackgroundWorkerHandle* handle = nullptr;
    if (!pg::call([&] { return RegisterDynamicBackgroundWorker(&description, &handle); }))
        return false;
    handle_.reset(handle, pfree);
    return true;
}

bool Child::is_running() const {
    pid_t pid = 0;
    return handle_ && pg::call([&] { return GetBackgroundWorkerPid(handle_.get(), &pid); }) != BGWH_STOPPED;
}

void Child::terminate() const {
    if (handle_)
        pg::call([&] { TerminateBackgroundWorker(handle_.get()); });
}

void connect(Oid database) {
    pg::call([&] {
        pqsignal(SIGHUP, SignalHandlerForConfigReload);
        pqsignal(SIGTERM, die);
        BackgroundWorkerUnblockSignals();
        BackgroundWorkerInitializeConnectionByOid(database, InvalidOid, 0);

        StartTransactionCommand();
        synchronous_commit_at_start = GetConfigOption("synchronous_commit", false, false);
        for (const auto& [name, value] : forced_settings)
            pg::force_setting(name, value);
        pgstat_report_appname(MyBgworkerEntry->bgw_name);
        CommitTransactionCommand();
    });
    if (OidIsValid(database))
        transaction(pg::prepare_conversions);
}

const std::string& configured_synchronous_commit() {
    return synchronous_commit_at_start;
}

void unwind_on_terminate() {
    pqsignal(SIGTERM, request_stop);
}

void set_deadline(Milliseconds from_now) {
    pg::call([&] { enable_timeout_after(deadline_timeout(), static_cast<int>(from_now.count())); });
}

void cancel_deadline() {
    pg::call([] { disable_timeout(deadline_timeout(), false); });
}

void finish_undisturbed() {
    finishing = true;
    QueryCancelPending = false;
}

void check_interrupts() {
    if (stop_requested && !finishing)
        throw Stop();
    pg::call([] {
        CHECK_FOR_INTERRUPTS();
        if (ConfigReloadPending && !IsTransactionState()) {
            ConfigReloadPending = false;
            ProcessConfigFile(PGC_SIGHUP);
        }
    });
}

namespace {

template <typename Sleep>
void wait_with(Milliseconds timeout, Sleep sleep) {
    check_interrupts();
    pg::call([&] {
        // It would hold back vacuum for as long as the wait lasts.
        InvalidateCatalogSnapshot();
        if (!IsTransactionOrTransactionBlock())
            pgstat_report_stat(false);
        sleep(std::max<long>(timeout.count(), 0));
        ResetLatch(MyLatch);
    });
    check_interrupts();
}

} // namespace

void wait(Milliseconds timeout) {
    wait_with(timeout, [](long milliseconds) {
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds, PG_WAIT_EXTENSION);
    });
}

SocketWait::SocketWait(pgsocket socket) {
    pg::call([&] {
        set_ = CreateWaitEventSet(pg::lasting_wait_set_owner(), 3);
        AddWaitEventToSet(set_, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, nullptr);
        AddWaitEventToSet(set_, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, nullptr, nullptr);
        socket_position_ = AddWaitEventToSet(set_, WL_SOCKET_READABLE, socket, nullptr, nullptr);
    });
}

SocketWait::~SocketWait() {
    FreeWaitEventSet(set_);
}

void SocketWait::wait(Milliseconds timeout, int socket_events) const {
    wait_with(timeout, [&](long milliseconds) {
        ModifyWaitEvent(set_, socket_position_, static_cast<uint32>(socket_events), nullptr);
        WaitEvent occurred;
        WaitEventSetWait(set_, milliseconds, &occurred, 1, PG_WAIT_EXTENSION);
    });
}

bool try_transaction(const std::function<void()>& body) {
    return attempt(Access::read_write, body);
}

void transaction(const std::function<void()>& body) {
    while (!try_transaction(body))
        wait(Milliseconds(100));
}

void read_transaction(const std::function<void()>& body) {
    while (!attempt(Access::one_snapshot, body))
        wait(Milliseconds(100));
}

// By query: 18 caches extensions, and a commit wakes workers before it invalidates caches.
bool is_installed() {
    return !pg::query("SELECT FROM pg_extension WHERE extname = 'pg_outbox'").empty();
}

bool awaits_update() {
    const std::vector<pg::Row> rows =
        pg::query("SELECT current_database() AS name, extversion FROM pg_extension "
                  "WHERE extname = 'pg_outbox' AND extversion <> $1",
                  {PG_OUTBOX_VERSION});
    static bool is_reported = false;
    if (!rows.empty() && !std::exchange(is_reported, true))
        pg::report(WARNING, "pg_outbox " PG_OUTBOX_VERSION " does nothing in database " +
                                in_quotes(rows[0]["name"].text()) + ", which has the SQL of version " +
                                rows[0]["extversion"].text() + ": run ALTER EXTENSION pg_outbox UPDATE");
    return !rows.empty();
}

std::string recover() {
    std::string failure;
    int code = 0;
    try {
        throw;
    } catch (const Stop&) {
        // No failure.
    } catch (const pg::ServerError& error) {
        code = error.data()->sqlerrcode;
        if (!stop_requested || code != ERRCODE_QUERY_CANCELED)
            failure = with_hint(error.what(), error.data()->hint);
    } catch (const Error& error) {
        failure = with_hint(error.what(), error.hint().c_str());
    } catch (const std::exception& error) {
        failure = error.what();
    }
    pg::call(roll_back);
    return is_from_dropped_extension(code) ? "" : failure;
}

} // namespace outbox::worker
