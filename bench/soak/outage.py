"""Three sinks are down while events keep coming. Nothing may be set aside or lost, and memory stays flat."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack

from bench.soak.footprint import Footprint
from harness.cluster import Cluster
from harness.database import Database
from harness.kafka import Kafka
from harness.nakadi import Nakadi, problem
from harness.streams import call
from harness.web import HANG_UP, Receiver

EVENT_TYPE = "order.created"
# The first half alone is more than a relay holds in memory, however long the outage.
EVENTS = 120_000
PER_TRANSACTION = 40
BEFORE = 1000
GROWTH_ALLOWED = 2.0  # MB


def check(seconds: int) -> Iterator[str]:
    print(f"\nAn outage of {seconds} s, during which {EVENTS:,} events commit", flush=True)
    with (
        Cluster() as cluster,
        Kafka() as kafka,
        Nakadi() as nakadi,
        Receiver() as hook,
        ExitStack() as watching,
    ):
        kafka.create_topic(EVENT_TYPE, partitions=4)
        nakadi.create_event_type(EVENT_TYPE)
        db = cluster.create_database()
        call(db, "create_event_type", EVENT_TYPE)
        sinks = {
            "kafka": {"bootstrap.servers": kafka.bootstrap},
            "nakadi": {"url": nakadi.url},
            "http": {"url": hook.url, "batch": True},
        }
        _write(db, 1, BEFORE)
        for kind, options in sinks.items():
            call(db, "create_sink", kind, kind, options)
            call(db, "create_stream", kind, kind, "{*}", on_error="dead_letter")
            db.wait_for_delivery(kind)
        footprints = {kind: watching.enter_context(Footprint(db, kind)) for kind in sinks}

        kafka.kill()
        nakadi.rule = problem(503, "Service unavailable")
        hook.rule = HANG_UP
        start = time.monotonic()
        _write_steadily(db, start, seconds)
        end = time.monotonic()
        yield from (f"{kind} is not retrying" for kind in sinks if db.status(kind)["state"] != "retrying")

        nakadi.rule = hook.rule = None
        kafka.start()
        for kind in sinks:
            db.wait_for_delivery(kind, timeout=600)
        watching.close()
        readers: dict[str, Callable[[], Iterable[int]]] = {
            "kafka": lambda: (record.json()["n"] for record in kafka.scan(EVENT_TYPE, 300)),
            "nakadi": lambda: (event["data"]["n"] for event in nakadi.events(EVENT_TYPE)),
            "http": lambda: (event["data"]["n"] for request in hook.accepted for event in request.json()),
        }
        yield from _judge(db, readers, footprints, start, end)
        yield from cluster.crashes()


def _write(db: Database, first: int, count: int) -> None:
    db.execute(
        """INSERT INTO order_created_outbox (key, payload)
           SELECT n %% 1000, json_build_object('n', n, 'note', repeat(md5(n::text), 12))
           FROM generate_series(%s::int, %s::int) n""",
        [first, first + count - 1],
    )


def _write_steadily(db: Database, start: float, seconds: int) -> None:
    for written in range(0, EVENTS, PER_TRANSACTION):
        _write(db, BEFORE + written + 1, PER_TRANSACTION)
        time.sleep(max(0, start + seconds * (written + PER_TRANSACTION) / EVENTS - time.monotonic()))


def _judge(
    db: Database,
    readers: Mapping[str, Callable[[], Iterable[int]]],
    footprints: Mapping[str, Footprint],
    start: float,
    end: float,
) -> Iterator[str]:
    fifths = [start + (end - start) * n / 5 for n in range(6)]
    print("  sink      lost  duplicates  dead letters   peak MB in each fifth of the outage   while draining")
    for kind, read in readers.items():
        numbers, footprint = list(read()), footprints[kind]
        lost = len(set(range(1, BEFORE + EVENTS + 1)) - set(numbers))
        dead = db.value("SELECT count(*) FROM outbox.dead_letters WHERE stream = %s", [kind])
        peaks = [footprint.peak(fifths[n], fifths[n + 1]) for n in range(5)]
        print(
            f"  {kind:<8}{lost:>6,}{len(numbers) - len(set(numbers)):>12,}{dead:>14,}   "
            f"{''.join(f'{peak:7.1f}' for peak in peaks)}{footprint.peak(end):17.1f}"
        )
        if lost or dead:
            yield f"{kind} lost {lost:,} events and dead-lettered {dead:,}"
        if peaks[-1] - peaks[2] > GROWTH_ALLOWED:
            yield f"the memory of {kind} grew from {peaks[2]:.1f} to {peaks[-1]:.1f} MB"
        if footprint.processes != 2:
            yield f"the relay or the sender of {kind} was replaced"
