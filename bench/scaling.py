"""How decoding and the drain change with the payload, the transaction and the number of streams."""

import time
from dataclasses import replace
from functools import partial

from bench import decoding, kafka_drain
from bench.backlog import paused_streams
from bench.contest import Options, report, take_turns
from bench.workload import load_orders, order_database
from harness.database import Database
from harness.kafka import Kafka

MOST_ROUNDS = 3
PAYLOAD_BYTES = {"100 B": 100, "1 kB": 1000, "10 kB": 10_000, "100 kB": 100_000}
TRANSACTION_EVENTS = [1, 10, 1000, 100_000]
STREAMS = [1, 2, 4, 8]
PEER = "pgoutput, decoding only"

# What report() is given, and the chart draws.
BY_PAYLOAD = "By payload size"
BY_TRANSACTION = "By events per transaction"
BY_STREAMS = "By number of streams"

# The text of a line takes 100 bytes, half of them random.
SIZED_PAYLOAD = """
    CREATE OR REPLACE FUNCTION order_payload(i bigint) RETURNS jsonb LANGUAGE sql IMMUTABLE
    RETURN jsonb_build_object('order_id', i, 'lines', (
        SELECT jsonb_agg(jsonb_build_object(
            'sku', md5(i || '-' || j), 'product', 'product name ' || j, 'quantity', j % 9, 'price', 79.90))
        FROM generate_series(1, {lines}) j))"""
LOAD = """
    DO $$ BEGIN
        SET synchronous_commit = off;
        FOR low IN 1 .. {events} BY {size} LOOP
            INSERT INTO order_outbox (key, payload)
            SELECT i % 1000, order_payload(i)
            FROM generate_series(low, least(low + {size} - 1, {events})) i;
            COMMIT;
        END LOOP;
    END $$"""


def rates(kafka: Kafka, options: Options, size: int, payload_bytes: int = 0) -> dict[str, list[float]]:
    with order_database(decoding.SETTINGS, plugins=["pg_outbox"]) as db:
        if payload_bytes:
            db.execute(SIZED_PAYLOAD.format(lines=payload_bytes // 100))
        contenders = {"pg_outbox into Kafka": kafka_drain.contender(db, kafka, options)}
        for name, plugin in {"pg_outbox": decoding.OURS, "pgoutput": decoding.PGOUTPUT}.items():
            decoding.create_slot(db, plugin.library)
            contenders[f"{name}, decoding only"] = partial(decoding.decode, db, plugin, options)
        db.execute(LOAD.format(events=options.events, size=size))
        db.execute("CHECKPOINT")
        return take_turns(contenders, options)


def drain_together(db: Database, kafka: Kafka, waiting: list[str], count: int, options: Options) -> float:
    """Events per second of all the streams, each of which carries every event."""
    streams = [waiting.pop() for _ in range(count)]
    for stream in streams:
        kafka_drain.create_topic(kafka, stream)
    start = time.perf_counter()
    db.execute("SELECT outbox.resume_stream(name) FROM unnest(%s::text[]) name", [streams])
    for stream in streams:
        db.wait_for_delivery(stream, kafka_drain.patience(options))
    seconds = time.perf_counter() - start
    db.execute("SELECT outbox.drop_stream(name) FROM unnest(%s::text[]) name", [streams])
    for stream in streams:
        kafka_drain.check_and_delete(kafka, stream, options)
    return count * options.events / seconds


def measure_streams(kafka: Kafka, options: Options) -> None:
    with order_database({"max_replication_slots": sum(STREAMS) * options.runs}) as db:
        waiting = []
        for number in range(sum(STREAMS)):
            sink = {"bootstrap.servers": kafka.bootstrap}
            waiting += paused_streams(db, f"sink{number}", "kafka", sink, options)
        load_orders(db, options.events)
        contenders = {str(n): partial(drain_together, db, kafka, waiting, n, options) for n in STREAMS}
        for count, figures in take_turns(contenders, options).items():
            report(f"{BY_STREAMS}: {count}", "events/s", {"pg_outbox into Kafka": figures})


def measure(options: Options) -> None:
    options = replace(options, rounds=min(options.rounds, MOST_ROUNDS))
    with kafka_drain.broker() as kafka:
        for label, payload_bytes in PAYLOAD_BYTES.items():
            # No more bytes than the reference workload has.
            fewer = replace(
                options, events=max(min(options.events, options.events * 570 // payload_bytes), 1)
            )
            report(f"{BY_PAYLOAD}: {label}", "events/s", rates(kafka, fewer, 10, payload_bytes), PEER)
        for size in TRANSACTION_EVENTS:
            report(f"{BY_TRANSACTION}: {size:,}", "events/s", rates(kafka, options, size), PEER)
        measure_streams(kafka, replace(options, events=max(options.events // 30, 1) * 10))
