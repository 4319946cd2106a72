"""What capture() adds to an insert, beside the usual PL/pgSQL trigger."""

import time
from functools import partial
from typing import NamedTuple

from bench.contest import Options, report, take_turns
from bench.workload import order_database
from harness.database import Database

# Per contender: its table, and where its events go.
TABLES = {
    "bare": ("orders_bare", None),
    "pg_outbox": ("orders_captured", "orders_captured_order_changed_outbox"),
    "PL/pgSQL trigger": ("orders_plpgsql", "usual_events"),
}
IN_BULK = "CALL insert_orders('{table}', {rows})"
ONE_BY_ONE = """
    DO $$ BEGIN
        FOR i IN 1 .. {rows} LOOP
            INSERT INTO {table} (purchaser, payment_method, status, currency, total, street, city, zip, note)
            VALUES ('customer-' || i, 'card', 'CREATED', 'EUR', i / 100.0, '12 Long Example Street',
                    'Berlin', '10115', 'leave the parcel at the door');
            COMMIT;
        END LOOP;
    END $$"""


class Cost(NamedTuple):
    microseconds: float
    wal_bytes: float


def cost_per_row(db: Database, statement: str, table: str, events: str | None, rows: int) -> Cost:
    # As a replica, so that no row becomes a delete event.
    db.execute(f"SET LOCAL session_replication_role = replica; TRUNCATE {table}, {events or table}")
    db.execute("CHECKPOINT")
    position = db.value("SELECT pg_current_wal_insert_lsn()")
    start = time.perf_counter()
    db.execute(statement.format(table=table, rows=rows))
    seconds = time.perf_counter() - start
    written = db.value("SELECT pg_current_wal_insert_lsn() - %s", [position])
    if (count := db.value(f"SELECT count(*) FROM {events or table}")) != rows:
        raise SystemExit(f"{table}: {count:,} events instead of {rows:,}")
    return Cost(seconds * 1e6 / rows, float(written) / rows)


def measure(options: Options) -> None:
    rows = max(options.events // 3, 1)
    # A sync per commit would hide what the triggers cost.
    with order_database({"synchronous_commit": "off"}) as db:
        db.execute("SELECT outbox.capture('orders_captured', 'order.changed')")
        for how, statement in {"in bulk": IN_BULK, "a transaction each": ONE_BY_ONE}.items():
            contenders = {name: partial(cost_per_row, db, statement, *TABLES[name], rows) for name in TABLES}
            costs = take_turns(contenders, options)
            bare = costs.pop("bare")
            report(f"A bare insert, {how}", "µs", {"bare": [cost.microseconds for cost in bare]})
            for field, (what, unit) in enumerate([("Time", "µs"), ("WAL", "bytes")]):
                added = {
                    name: [own[field] - base[field] for own, base in zip(runs, bare, strict=True)]
                    for name, runs in costs.items()
                }
                report(f"{what} added to an insert, {how}", unit, added, baseline="PL/pgSQL trigger")
