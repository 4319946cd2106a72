"""What an aggregate costs a writer, beside a deferred PL/pgSQL trigger that builds the same document."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from bench.contest import Options, report, take_turns
from bench.usage import Usage
from bench.workload import order_database
from harness.database import Database

TABLES = """
    CREATE SCHEMA {schema};
    CREATE TABLE {schema}.orders (id bigint PRIMARY KEY, customer text, status text, total numeric(12, 2));
    CREATE TABLE {schema}.lines (order_id bigint REFERENCES {schema}.orders, number int, sku text,
                                 quantity int, price numeric(12, 2), PRIMARY KEY (order_id, number))
"""
# It builds each document once per transaction, and locks the root so that the last event is complete.
BY_HAND = """
    CREATE TABLE by_hand.events (
        seq bigserial PRIMARY KEY, id uuid NOT NULL DEFAULT gen_random_uuid(), key text, op text NOT NULL,
        occurred_at timestamptz NOT NULL DEFAULT clock_timestamp(), headers jsonb, payload json);
    CREATE FUNCTION by_hand.publish() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        root bigint;
    BEGIN
        IF TG_TABLE_NAME = 'orders' THEN root := NEW.id; ELSE root := NEW.order_id; END IF;
        IF current_setting('by_hand.last', true) IS DISTINCT FROM root::text THEN
            PERFORM set_config('by_hand.last', root::text, true), pg_advisory_xact_lock(root % 256);
            INSERT INTO by_hand.events (key, op, payload)
            SELECT id, CASE TG_OP WHEN 'INSERT' THEN 'create' ELSE 'update' END, row_to_json(document)
            FROM (SELECT o.*, ARRAY(SELECT l FROM by_hand.lines l WHERE order_id = o.id ORDER BY number) lines
                  FROM by_hand.orders o WHERE id = root) document;
        END IF;
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER publish AFTER INSERT OR UPDATE ON by_hand.orders
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION by_hand.publish();
    CREATE CONSTRAINT TRIGGER publish AFTER INSERT OR UPDATE ON by_hand.lines
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION by_hand.publish()
"""
# Per contender: its schema, and where its events go.
CONTENDERS = {
    "bare": ("bare", None),
    "pg_outbox": ("ours", "ours.orders_order_outbox"),
    "deferred trigger": ("by_hand", "by_hand.events"),
}
# They run in this order, on the same orders.
STEPS = {
    "placing an order with 3 lines": """
        DO $$ BEGIN FOR i IN 1 .. {roots} LOOP
            INSERT INTO {schema}.orders VALUES (i, 'customer-' || i, 'placed', 59.70);
            INSERT INTO {schema}.lines SELECT i, n, 'sku-' || n, 1, 19.90 FROM generate_series(1, 3) n;
            COMMIT;
        END LOOP; END $$""",
    "changing one line": """
        DO $$ BEGIN FOR i IN 1 .. {roots} LOOP
            UPDATE {schema}.lines SET quantity = 2 WHERE order_id = i AND number = 2;
            COMMIT;
        END LOOP; END $$""",
    "an update of all orders": "UPDATE {schema}.orders SET status = 'paid'",
}
# As a replica, so that no row becomes a delete event.
EMPTY = "SET LOCAL session_replication_role = replica; TRUNCATE {schema}.orders, {events} CASCADE"


def microseconds_per_root(db: Database, schema: str, events: str | None, roots: int) -> list[float]:
    db.execute(EMPTY.format(schema=schema, events=events or f"{schema}.lines"))
    db.execute("CHECKPOINT")
    costs = []
    for statement in STEPS.values():
        start = time.perf_counter()
        db.execute(statement.format(schema=schema, roots=roots))
        costs.append((time.perf_counter() - start) * 1e6 / roots)
    if events and (count := db.value(f"SELECT count(*) FROM {events}")) != len(STEPS) * roots:
        raise SystemExit(f"{schema}: {count:,} events instead of {len(STEPS) * roots:,}")
    return costs


def require_same_documents(db: Database) -> None:
    ours, theirs = (
        f"SELECT key, op, payload::jsonb FROM {table}" for _, table in CONTENDERS.values() if table
    )
    if db.value(f"SELECT count(*) FROM ({ours} EXCEPT ALL {theirs}) different"):
        raise SystemExit("the aggregate and the trigger built different documents")


def peak_megabytes(db: Database, schema: str, events: str | None, roots: int) -> float:
    """Of a new backend, while one transaction inserts that many roots."""
    db.execute(EMPTY.format(schema=schema, events=events or f"{schema}.lines"))
    insert = f"""INSERT INTO {schema}.orders
                 SELECT n, 'customer-' || n, 'placed', 0 FROM (SELECT generate_series(1, {roots})) s (n)"""
    with db.connect() as writer, ThreadPoolExecutor() as pool:
        usage = Usage([writer.connection.info.backend_pid])
        transaction = pool.submit(writer.execute, insert)
        while not wait([transaction], timeout=0.01).done:
            usage.sample()
        transaction.result()
        usage.sample()
    if events and (count := db.value(f"SELECT count(*) FROM {events}")) != roots:
        raise SystemExit(f"{schema}: {count:,} events instead of {roots:,}")
    return usage.peak_bytes / 1e6


def measure(options: Options) -> None:
    roots = max(options.events // 15, 1)
    # A sync per commit would hide what the triggers cost.
    with order_database({"synchronous_commit": "off"}) as db:
        for schema, _ in CONTENDERS.values():
            db.execute(TABLES.format(schema=schema))
        db.execute(BY_HAND)
        db.execute("SELECT outbox.capture_aggregate('ours.orders', 'order', '{ours.lines}')")

        costs = take_turns(
            {name: partial(microseconds_per_root, db, *where, roots) for name, where in CONTENDERS.items()},
            options,
        )
        require_same_documents(db)
        bare = costs.pop("bare")
        for step, what in enumerate(STEPS):
            added = {
                name: [own[step] - base[step] for own, base in zip(runs, bare, strict=True)]
                for name, runs in costs.items()
            }
            report(
                f"Time that an aggregate adds per root to {what}", "µs", added, baseline="deferred trigger"
            )

        many = options.events * 10 // 3
        peaks = {name: [peak_megabytes(db, *where, many)] for name, where in CONTENDERS.items()}
        report(f"Peak memory of a transaction with {many:,} roots", "MB", peaks)
