"""What a running stream costs the work that it does not carry: pgbench, and an idle server."""

import re
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.consumers import CONSUMERS, Consumer
from bench.contest import Options, compare, report, take_turns
from bench.workload import order_database
from harness.database import Database
from harness.machine import program, run
from harness.waiting import wait_until

SECONDS = 5


class Load(NamedTuple):
    transactions_per_second: float
    reader_microseconds: float = 0  # of CPU, per transaction


def cpu_seconds(processes: list[int]) -> float:
    """Of every thread, to the nanosecond: clock ticks would show an idle process as 0."""
    threads = [path for pid in processes for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def pgbench(db: Database) -> float:
    db.execute("VACUUM")
    db.execute("CHECKPOINT")
    clients = ["--client=4", "--protocol=prepared", "--no-vacuum"]
    output = run(program("pgbench"), *clients, f"--time={SECONDS}", db.dsn)
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


def await_event(consumer: Consumer, mark: str) -> None:
    consumer.db.execute("INSERT INTO order_outbox (payload) VALUES (to_jsonb(%s::text))", [mark])
    wait_until(lambda: consumer.has_received(mark))


def pgbench_alone(db: Database) -> Load:
    return Load(pgbench(db))


def pgbench_beside(db: Database, kind: type[Consumer]) -> Load:
    with kind(db) as consumer:
        await_event(consumer, "before")
        processes = consumer.processes()
        before = cpu_seconds(processes)
        rate = pgbench(db)
        await_event(consumer, "after")
        return Load(rate, (cpu_seconds(processes) - before) * 1e6 / (rate * SECONDS))


def idle_percent(db: Database, kind: type[Consumer]) -> float:
    with kind(db) as consumer:
        await_event(consumer, "before")
        processes = consumer.processes()
        before = cpu_seconds(processes)
        time.sleep(SECONDS)
        return (cpu_seconds(processes) - before) / SECONDS * 100


def measure(options: Options) -> None:
    with order_database({}) as db:
        run(program("pgbench"), "--initialize", "--scale=10", db.dsn)
        beside = {name: partial(pgbench_beside, db, kind) for name, kind in CONSUMERS.items()}
        loads = take_turns({"nothing": partial(pgbench_alone, db), **beside}, options)
        rates = {name: [load.transactions_per_second for load in runs] for name, runs in loads.items()}
        report("pgbench on other tables, beside", "transactions/s", rates, baseline="pgoutput")
        costs = {name: [load.reader_microseconds for load in loads[name]] for name in beside}
        report("The reader's CPU per pgbench transaction", "µs", costs, baseline="pgoutput")
        idle = {name: partial(idle_percent, db, kind) for name, kind in CONSUMERS.items()}
        compare("CPU of the server's processes for an idle reader", "% of a core", idle, options)
