"""Drains a large load and a tenth of it, from the WAL and by catch-up. Memory is bounded, and time linear."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench.backlog import pause
from bench.soak.destinations import Destination
from bench.soak.footprint import MEGABYTE, Footprint
from harness.cluster import Cluster
from harness.database import Database
from harness.streams import call

ALLOWANCE = 100  # MB beyond logical_decoding_work_mem
MOST_CPU_RATIO = 15  # for ten times the work
SETTINGS = {
    "shared_buffers": "256MB",
    "max_wal_size": "20GB",
    "checkpoint_timeout": "1h",
    "autovacuum": "off",
}


@dataclass(frozen=True)
class Load:
    outboxes: int
    transactions: int  # which take turns among the outboxes
    events_each: int

    @property
    def events(self) -> int:
        return self.transactions * self.events_each


@dataclass(frozen=True)
class Drain:
    seconds: float
    cpu_seconds: float
    peak: float
    problems: list[str]


# At a percentage of the full size.
LOADS: dict[str, Callable[[float], Load]] = {
    "transaction": lambda percent: Load(1, 1, round(50_000 * percent)),
    "backlog": lambda percent: Load(1, round(1000 * percent), 100),
    "outboxes": lambda percent: Load(round(10 * percent), round(100 * percent), 100),
}


def check(name: str, percent: int, destination: Destination) -> Iterator[str]:
    print(f"\n{name}, into {destination.kind}")
    print("  from      outboxes      events  peak MB  wall s   CPU s   against the tenth", flush=True)
    tenths: dict[str, Drain] = {}
    for load in (LOADS[name](percent / 10), LOADS[name](percent)):
        for origin, drain in _drains(load, destination):
            line = f"  {origin:<10}{load.outboxes:>8,}{load.events:>12,}"
            line += f"{drain.peak:9.1f}{drain.seconds:8.1f}{drain.cpu_seconds:8.1f}"
            if (tenth := tenths.setdefault(origin, drain)) is not drain and tenth.cpu_seconds:
                line += f"   wall x {drain.seconds / tenth.seconds:.1f}"
                line += f", CPU x {drain.cpu_seconds / tenth.cpu_seconds:.1f}"
                if drain.cpu_seconds > MOST_CPU_RATIO * tenth.cpu_seconds:
                    drain.problems.append(f"more than {MOST_CPU_RATIO} times the CPU time of a tenth")
            print(line, flush=True)
            yield from (
                f"{name}, {load.events:,} events from {origin}: {problem}" for problem in drain.problems
            )


def _drains(load: Load, destination: Destination) -> Iterator[tuple[str, Drain]]:
    with Cluster(SETTINGS) as cluster:
        db = cluster.create_database()
        for number in range(load.outboxes):
            call(db, "create_event_type", f"e{number}")
        call(db, "create_sink", "sink", destination.kind, destination.options)

        call(db, "create_stream", "wal", "sink", "{*}", topic=destination.new_topic())
        db.wait_for_delivery("wal", timeout=300)
        pause(db, "wal")
        _write(db, load)
        yield "WAL", _drain(db, "wal", load, destination)

        with db.connection.transaction():
            call(db, "create_stream", "rows", "sink", "{*}", topic=destination.new_topic())
            call(db, "pause_stream", "rows")
        yield "catch-up", _drain(db, "rows", load, destination)


def _write(db: Database, load: Load) -> None:
    db.execute(f"""
        DO $$ BEGIN
            FOR t IN 0 .. {load.transactions - 1} LOOP
                EXECUTE format($sql$ INSERT INTO e%s_outbox (key, payload)
                                     SELECT n %% 1000, ('{{"order_id":' || n || '}}')::json
                                     FROM generate_series($1 + 1, $1 + {load.events_each}) n $sql$,
                               t % {load.outboxes}) USING t * {load.events_each};
                COMMIT;
            END LOOP;
        END $$""")


def _drain(db: Database, stream: str, load: Load, destination: Destination) -> Drain:
    with Footprint(db, stream) as footprint:
        start = time.monotonic()
        call(db, "resume_stream", stream)
        db.wait_for_delivery(stream, timeout=300 + load.events / 5000)
        seconds = time.monotonic() - start
    pause(db, stream)

    problems = db.cluster.crashes()
    received, distinct = destination.tally(
        db.value("SELECT topic FROM outbox.streams WHERE name = %s", [stream])
    )
    if (received, distinct) != (load.events, load.events):
        problems.append(f"{received:,} arrived, {distinct:,} of them distinct")
    limit = (
        ALLOWANCE + db.value("SELECT pg_size_bytes(current_setting('logical_decoding_work_mem'))") / MEGABYTE
    )
    if footprint.peak() > limit:
        problems.append(f"{footprint.peak():.0f} MB is more than {limit:.0f}")
    return Drain(seconds, footprint.cpu_seconds, footprint.peak(), problems)
