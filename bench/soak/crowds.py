"""Thousands of captures or partitions, and a tenth as many. Idleness and other tables' DDL cost the same.

A statement's cost is the CPU time of its backend, which a busy machine changes far less than wall time.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench.usage import cpu_nanoseconds
from harness import machine
from harness.cluster import Cluster
from harness.database import Database
from harness.streams import FileStream, call

SETTINGS = {"shared_buffers": "256MB", "max_locks_per_transaction": "1024"}
REPEATS = 30
IDLE_SECONDS = 120  # at the full size: several rounds of retention, and a review of the streams' tables
MOST_IDLE_PERCENT = 1.0
# For ten times the tables. The allowance keeps noise from failing what takes a millisecond.
MOST_RATIO = 2
ALLOWANCE_MS = 1.0

UNRELATED = {
    "GRANT and REVOKE": "GRANT SELECT ON other TO PUBLIC; REVOKE SELECT ON other FROM PUBLIC",
    "ALTER TABLE": "ALTER TABLE other RENAME n TO m; ALTER TABLE other RENAME m TO n",
    "CREATE and DROP TABLE": "CREATE TABLE brief (n int); DROP TABLE brief",
}


@dataclass(frozen=True)
class Crowd:
    size: int
    create: Callable[[Database, int], None]
    # The name and the milliseconds of adding one more. Each stream adds to that, so there is only one.
    measure: Callable[[Database, int], dict[str, float]]


def _create_captures(db: Database, size: int) -> None:
    for number in range(size):
        db.execute(f"CREATE TABLE t{number} (id int PRIMARY KEY, n int)")
        call(db, "capture", f"t{number}", f"e{number}", condition="n > 0")


def _measure_new_captures(db: Database, size: int) -> dict[str, float]:
    costs = []
    for number in range(size, size + REPEATS):
        db.execute(f"CREATE TABLE t{number} (id int PRIMARY KEY, n int)")
        costs.append(_cost(db, f"SELECT outbox.capture('t{number}', 'e{number}', condition => 'n > 0')"))
    return {"a capture": statistics.median(costs)}


def _partition(parent: str, number: int) -> str:
    return f"CREATE TABLE {parent}_{number} PARTITION OF {parent} FOR VALUES IN ({number})"


def _create_partitions(db: Database, size: int) -> None:
    """The table `plain` has as many, and shows what the server alone takes."""
    for parent in ("events", "plain"):
        db.execute(f"CREATE TABLE {parent} (id int, at timestamptz, payload jsonb) PARTITION BY LIST (id)")
        for number in range(size):
            db.execute(_partition(parent, number))
    call(db, "register_table", "events", "e", time_column="at", append_only=True, retention="1 day")


def _measure_new_partitions(db: Database, size: int) -> dict[str, float]:
    numbers = range(size, size + REPEATS)
    extra = [_cost(db, _partition("events", n)) - _cost(db, _partition("plain", n)) for n in numbers]
    return {"a partition, beyond a plain one": max(statistics.median(extra), 0)}


CROWDS = {
    "captures": Crowd(5000, _create_captures, _measure_new_captures),
    "partitions": Crowd(2000, _create_partitions, _measure_new_partitions),
}


def check(name: str, percent: int) -> Iterator[str]:
    crowd = CROWDS[name]
    size = max(crowd.size * percent // 100, 10)
    seconds = max(IDLE_SECONDS * min(percent, 100) // 100, 10)
    print(f"\n{size:,} {name} and 10 streams, beside {size // 10:,} and 1", flush=True)
    tenth_idle, tenth = _measure(crowd, size // 10, 1, seconds)
    idle, whole = _measure(crowd, size, 10, seconds)

    print(f"  {'':<36}{'a tenth':>10}{'all':>10}")
    print(f"  {'idle scheduler, % of a core':<36}{tenth_idle:10.2f}{idle:10.2f}")
    if idle >= MOST_IDLE_PERCENT:
        yield f"with {size:,} {name}, the idle scheduler takes {idle:.1f}% of a core"
    for what, cost in whole.items():
        print(f"  {what + ', ms':<36}{tenth[what]:10.2f}{cost:10.2f}")
        if cost > MOST_RATIO * tenth[what] + ALLOWANCE_MS:
            yield f"with {size:,} {name}, {what} takes {cost:.1f} ms, and with a tenth {tenth[what]:.1f}"


def _measure(crowd: Crowd, size: int, streams: int, seconds: int) -> tuple[float, dict[str, float]]:
    """The idle scheduler's percentage of a core, and the milliseconds of each statement."""
    with Cluster(SETTINGS) as cluster:
        db = cluster.create_database()
        start = time.monotonic()
        crowd.create(db, size)
        db.execute("CREATE TABLE other (n int); ANALYZE")
        folder = machine.lasting_folder()
        first = FileStream(db, folder, name="s0")
        db.wait_for_delivery(first.name, 600)
        print(f"  set up {size:,} in {time.monotonic() - start:.0f} s", flush=True)
        additions = crowd.measure(db, size)
        # Paused streams need no worker, and cost DDL as much as running ones.
        for number in range(1, streams):
            with db.connection.transaction():
                call(db, "pause_stream", FileStream(db, folder, name=f"s{number}").name)

        idle = _idle_percent(db, seconds)
        costs = {
            what: statistics.median(_cost(db, statement) for _ in range(REPEATS))
            for what, statement in UNRELATED.items()
        }
        return idle, costs | additions


def _cost(db: Database, statement: str) -> float:
    before = _settled_nanoseconds(db)
    db.execute(statement)
    return (_settled_nanoseconds(db) - before) / 1e6


def _settled_nanoseconds(db: Database) -> int:
    time.sleep(0.005)  # for the backend to go to sleep after its answer
    return cpu_nanoseconds(db.connection.info.backend_pid)


def _idle_percent(db: Database, seconds: int) -> float:
    time.sleep(seconds / 10)  # for the scheduler to take in the last change
    pid = db.value(
        "SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_outbox scheduler' AND datname = %s",
        [db.name],
    )
    before = cpu_nanoseconds(pid)
    time.sleep(seconds)
    return (cpu_nanoseconds(pid) - before) / 1e9 / seconds * 100
