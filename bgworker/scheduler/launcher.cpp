// One per cluster. It starts a scheduler for each database that has work, and finds those at start-up
// by giving each database a scheduler in turn, which exits at once where there is nothing to do.
#include <map>
#include <set>

#include "bgworker/worker.hpp"
#include "bgworker/workers.hpp"
#include "engine/restart_delay.hpp"
#include "pg/cluster_copy.hpp"
#include "pg/report.hpp"
#include "pg/shared_state.hpp"

extern "C" {
#include "access/heapam.h"
#include "access/tableam.h"
#include "catalog/pg_database.h"
#include "storage/ipc.h"
}

namespace outbox {
namespace {

using pg::shared::Locked;
using worker::Milliseconds;

constexpr Milliseconds longest_pause{3000};

// The databases that exist, and whether each takes connections.
std::map<Oid, bool> list_databases() {
    std::map<Oid, bool> databases;
    worker::transaction([&] {
        pg::call([&] {
            Relation catalog = table_open(DatabaseRelationId, AccessShareLock);
            TableScanDesc scan = table_beginscan_catalog(catalog, 0, nullptr);
            while (HeapTuple tuple = heap_getnext(scan, ForwardScanDirection)) {
                auto* database = reinterpret_cast<Form_pg_database>(GETSTRUCT(tuple));
                databases[database->oid] = database->datallowconn && !database_is_invalid_form(database);
            }
            table_endscan(scan);
            table_close(catalog, AccessShareLock);
        });
    });
    return databases;
}

class Launcher {
public:
    void step() {
        find_databases_to_probe();
        probe_next_database();
        const std::vector<Oid> unserved = find_unserved_databases();
        if (unserved.empty())
            return;
        const std::map<Oid, bool> databases = list_databases();
        for (const Oid database : unserved) {
            const auto found = databases.find(database);
            if (found == databases.end())
                forget(database);
            else if (found->second)
                start_scheduler(database);
            else
                schedulers_[database].backoff.fail();
        }
    }

    Milliseconds pause() const {
        if (probed_ == InvalidOid && !unprobed_.empty())
            return Milliseconds(10);
        return is_waiting_to_retry_ ? Milliseconds(200) : longest_pause;
    }

private:
    struct Scheduler {
        worker::Child process;
        RestartDelay backoff{Milliseconds(200), Milliseconds(5000)};
    };

    // Nothing announces that a database takes connections again, so those that do not are watched.
    void find_databases_to_probe() {
        const bool wants_all = std::exchange(Locked()->must_probe, false);
        if (!wants_all && worker::Clock::now() < next_listing_)
            return;
        next_listing_ = worker::Clock::now() + longest_pause;
        const std::set<Oid> were_closed = std::exchange(closed_, {});
        for (const auto& [database, takes_connections] : list_databases()) {
            if (!takes_connections)
                closed_.insert(database);
            else if (wants_all || were_closed.contains(database))
                unprobed_.push_back(database);
        }
    }

    // One at a time, so that a cluster with many databases keeps its workers for other things.
    void probe_next_database() {
        const Locked shared;
        const pg::shared::Database* probed = OidIsValid(probed_) ? shared->find_database(probed_) : nullptr;
        if (probed != nullptr && !probed->has_work && worker::Clock::now() < probe_deadline_)
            return;
        probed_ = InvalidOid;
        if (unprobed_.empty())
            return;
        if (pg::shared::Database* database = shared->find_or_add_database(unprobed_.back())) {
            database->wanted = true;
            probed_ = database->oid;
            probe_deadline_ = worker::Clock::now() + std::chrono::seconds(5);
            unprobed_.pop_back();
        }
    }

    std::vector<Oid> find_unserved_databases() {
        std::vector<pg::shared::Database> entries;
        {
            const Locked shared;
            entries.assign(shared->databases.begin(), shared->databases.end());
        }
        std::map<Oid, Scheduler> known;
        std::vector<Oid> unserved;
        is_waiting_to_retry_ = false;
        for (const pg::shared::Database& database : entries) {
            if (!database.wanted)
                continue;
            Scheduler& scheduler = known[database.oid] = schedulers_[database.oid];
            if (database.scheduler.pid != 0)
                continue;
            is_waiting_to_retry_ = true;
            if (database.suspended_by != 0)
                scheduler.backoff.reset();
            else if (!scheduler.process.is_running() && (database.changed || scheduler.backoff.is_over()))
                unserved.push_back(database.oid);
        }
        schedulers_ = std::move(known);
        return unserved;
    }

    void start_scheduler(Oid oid) {
        Scheduler& scheduler = schedulers_[oid];
        scheduler.backoff.fail();
        const std::string name = "pg_outbox scheduler for database " + std::to_string(oid);
        const bool started = scheduler.process.start(
            worker::describe("outbox_scheduler_main", "pg_outbox scheduler", name), oid);
        bool was_starved = false;
        {
            const Locked shared;
            if (pg::shared::Database* database = shared->find_database(oid)) {
                was_starved = std::exchange(database->starved, !started);
                database->changed = false;
            }
        }
        if (!started && !was_starved)
            pg::report(WARNING,
                       name + " cannot start: no background worker is free: raise max_worker_processes");
    }

    static void forget(Oid oid) {
        const Locked shared;
        if (pg::shared::Database* database = shared->find_database(oid))
            *database = {};
        for (pg::shared::Stream& stream : shared->streams)
            if (stream.database == oid)
                pg::shared::State::remove_stream(stream);
    }

    std::map<Oid, Scheduler> schedulers_;
    std::set<Oid> closed_;
    worker::Clock::time_point next_listing_;
    std::vector<Oid> unprobed_;
    Oid probed_ = InvalidOid;
    worker::Clock::time_point probe_deadline_;
    bool is_waiting_to_retry_ = false;
};

void unregister(int /*code*/, Datum /*argument*/) {
    pg::entry([] { Locked()->launcher = {}; });
}

} // namespace

void register_launcher() {
    BackgroundWorker description =
        worker::describe("outbox_launcher_main", "pg_outbox launcher", "pg_outbox launcher");
    description.bgw_restart_time = 2;
    pg::call([&] { RegisterBackgroundWorker(&description); });
}

void run_launcher() {
    worker::connect(InvalidOid);
    pg::cluster_copy::note_end_of_recovery();
    pg::call([] { before_shmem_exit(unregister, 0); });
    {
        const Locked shared;
        shared->launcher = {MyProcPid, MyLatch};
        shared->must_probe = true;
    }
    for (Launcher launcher;; worker::wait(launcher.pause()))
        launcher.step();
}

} // namespace outbox
