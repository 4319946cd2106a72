"""How long an event waits behind one large transaction on a table that is not an outbox."""

import time
import uuid
from functools import partial
from typing import NamedTuple

from bench.consumers import CONSUMERS, Consumer
from bench.contest import Options, report, take_turns
from bench.workload import order_database
from harness.database import Database

ROWS_PER_EVENT = 10
LONGEST_WAIT = 600


class Delay(NamedTuple):
    milliseconds: float
    spilled_megabytes: float


def delay(db: Database, kind: type[Consumer], rows: int, is_lagging: bool) -> Delay:
    db.execute("TRUNCATE noise; CHECKPOINT")
    with kind(db) as consumer:
        if is_lagging:
            consumer.stop()
        db.execute("CALL load_noise(%s::int)", [rows])
        start = time.perf_counter()
        mark = uuid.uuid4().hex
        db.execute("INSERT INTO order_outbox (payload) VALUES (to_jsonb(%s::text))", [mark])
        if is_lagging:
            consumer.start()
        while not consumer.has_received(mark):
            if time.perf_counter() - start > LONGEST_WAIT:
                raise SystemExit(f"{kind.__name__}: the event did not arrive")
            time.sleep(0.001)
        seconds = time.perf_counter() - start
        consumer.stop()
        spilled = db.value("SELECT spill_bytes FROM pg_stat_replication_slots")
    return Delay(seconds * 1000, spilled / 1e6)


def measure(options: Options) -> None:
    rows = options.events * ROWS_PER_EVENT
    with order_database({}) as db:
        for is_lagging, how in {False: "reading along", True: "started afterwards"}.items():
            contenders = {
                name: partial(delay, db, kind, rows, is_lagging) for name, kind in CONSUMERS.items()
            }
            delays = take_turns(contenders, options)
            waits = {name: [run.milliseconds for run in runs] for name, runs in delays.items()}
            spills = {name: [run.spilled_megabytes for run in runs] for name, runs in delays.items()}
            report(f"The next event after a foreign transaction, {how}", "ms", waits, baseline="pg_outbox")
            report(f"Spilled for its {rows:,} rows, {how}", "MB", spills)
