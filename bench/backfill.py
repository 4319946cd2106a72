"""How fast a backfill fills an outbox, beside one INSERT ... SELECT into the same outbox."""

import time

from bench.contest import Options, compare, require_all
from bench.workload import order_database
from harness.database import Database
from harness.streams import call
from harness.waiting import wait_until

PLAIN = "INSERT ... SELECT"
OUTBOX = "orders_order_outbox"


def create_orders(db: Database, rows: int) -> None:
    db.execute("""
        CREATE TABLE orders (
            id bigint PRIMARY KEY, purchaser text, status text, total numeric(12, 2), is_gift boolean,
            placed_at timestamptz, note text, shipping jsonb)""")
    db.execute(
        """INSERT INTO orders
           SELECT i, o ->> 'purchaser', o ->> 'status', (o ->> 'total')::numeric, i %% 7 = 0,
                  now() - i * interval '1s', o ->> 'note', o -> 'shipping'
           FROM generate_series(1, %s::int) i, order_payload(i) o""",
        [rows],
    )
    call(db, "capture", "orders", "order")


def start_afresh(db: Database) -> None:
    db.execute(f"TRUNCATE {OUTBOX}")
    db.execute("VACUUM ANALYZE orders")
    db.execute("CHECKPOINT")


def rate(db: Database, seconds: float, options: Options) -> float:
    require_all("in the outbox", db.value(f"SELECT count(DISTINCT key) FROM {OUTBOX}"), options)
    return options.events / seconds


def insert_select(db: Database, options: Options) -> float:
    start_afresh(db)
    start = time.monotonic()
    db.execute(f"INSERT INTO {OUTBOX} (key, op, payload) SELECT id, 'snapshot', to_jsonb(t) FROM orders t")
    return rate(db, time.monotonic() - start, options)


def backfill(db: Database, options: Options) -> float:
    start_afresh(db)
    call(db, "backfill", "orders", "order", restart=True)
    took = wait_until(
        lambda: db.value("SELECT finished_at - started_at FROM outbox.backfills"), 60 + options.events / 1000
    )
    return rate(db, took.total_seconds(), options)


def measure(options: Options) -> None:
    with order_database({}) as db:
        create_orders(db, options.events)
        contenders = {PLAIN: lambda: insert_select(db, options), "backfill": lambda: backfill(db, options)}
        compare("Backfilling a table into its outbox", "rows/s", contenders, options, baseline=PLAIN)
