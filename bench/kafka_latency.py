"""From a commit to a Kafka consumer, at a steady rate: pg_outbox beside Debezium's outbox router."""

import itertools
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from statistics import quantiles

from bench import debezium_peer
from bench.contest import Options, report, take_turns
from bench.kafka_drain import MOST_ROUNDS, PARTITIONS, broker
from bench.workload import EVENT_TYPE, load_orders, order_database
from harness.database import Database
from harness.debezium import Connect
from harness.kafka import Kafka, Record
from harness.machine import program
from harness.streams import call

# Events per second, and the seconds of one run at that rate.
RATES = {2000: 3, 100: 6}
WRITERS = 4
WARM_UP_EVENTS = 100_000
PATIENCE = 120
INSERT = """\\set n random(1, 1000000)
INSERT INTO order_outbox (key, payload) VALUES (:n % 1000, order_payload(:n))"""

# Relays new events to a topic for as long as its `with` block lasts.
Relay = Callable[[str], AbstractContextManager[None]]

_topics = (f"latency_{number}" for number in itertools.count())


@contextmanager
def pg_outbox(db: Database, topic: str) -> Iterator[None]:
    create = "SELECT outbox.create_stream(%s, 'kafka', %s, start => 'latest', topic => %s)"
    db.execute(create, [topic, [EVENT_TYPE], topic])
    db.wait_for_delivery(topic)
    yield
    db.execute("SELECT outbox.drop_stream(%s)", [topic])


@contextmanager
def debezium(db: Database, connect: Connect, topic: str) -> Iterator[None]:
    connector = debezium_peer.connector(connect, db, debezium_peer.LATENCY, topic).start()
    yield
    connector.remove()
    db.execute("SELECT pg_drop_replication_slot(%s)", [connector.name])


def warm_up(db: Database, kafka: Kafka, relay: Relay, events: int) -> None:
    topic = kafka.create_topic(next(_topics), PARTITIONS)
    with relay(topic):
        load_orders(db, events)
        for _ in kafka.batches(topic, events, PATIENCE):
            pass


def latencies(db: Database, kafka: Kafka, relay: Relay, rate: int, events: int) -> list[float]:
    """In milliseconds, from the commit's timestamp, which is taken just before its WAL is flushed."""
    topic = kafka.create_topic(next(_topics), PARTITIONS)
    script = db.cluster.folder / "insert.sql"
    script.write_text(INSERT)
    pgbench = [program("pgbench"), "--no-vacuum", "--file", script, f"--client={WRITERS}", f"--rate={rate}"]
    pgbench += [f"--transactions={events // WRITERS}", db.dsn]
    with relay(topic), kafka.following(topic, PATIENCE) as messages:
        # The producer's and the consumer's connections are open once these have come.
        load_orders(db, 100)
        for _ in range(100):
            next(messages)
        db.execute("TRUNCATE order_outbox")
        with subprocess.Popen([str(word) for word in pgbench], stdout=subprocess.DEVNULL):
            arrivals = [(time.time(), message) for message in itertools.islice(messages, events)]

    query = "SELECT id::text, extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM order_outbox"
    commits = dict(db.rows(query))
    arrived = {Record.of(message).headers["id"]: moment for moment, message in arrivals}
    if len(commits) != events or set(arrived) != {event.encode() for event in commits}:
        raise SystemExit(f"{topic}: {len(arrived):,} distinct events instead of {events:,}")
    achieved = events / (max(commits.values()) - min(commits.values()))
    if achieved < 0.8 * rate:
        print(f"  The writers reached only {achieved:,.0f} of {rate:,} events/s in one run")
    return [(arrived[event.encode()] - moment) * 1000 for event, moment in commits.items()]


def measure(options: Options) -> None:
    options = replace(options, rounds=min(options.rounds, MOST_ROUNDS))
    with (
        broker() as kafka,
        order_database({"track_commit_timestamp": "on"}) as db,
        debezium_peer.worker(kafka, debezium_peer.LATENCY) as connect,
    ):
        call(db, "create_sink", "kafka", "kafka", {"bootstrap.servers": kafka.bootstrap})
        relays: dict[str, Relay] = {
            "pg_outbox": partial(pg_outbox, db),
            "Debezium, tuned": partial(debezium, db, connect),
        }
        warm_up(db, kafka, relays["Debezium, tuned"], min(options.events, WARM_UP_EVENTS))

        for rate, seconds in RATES.items():
            events = min(rate * seconds, options.events) // WRITERS * WRITERS
            contenders = {
                name: partial(latencies, db, kafka, relay, rate, events) for name, relay in relays.items()
            }
            runs = take_turns(contenders, options)
            for percentile in (50, 99):
                figures = {
                    name: [quantiles(run, n=100, method="inclusive")[percentile - 1] for run in own]
                    for name, own in runs.items()
                }
                title = f"Commit to consumer at {rate:,} events/s, p{percentile}"
                report(title, "ms", figures, baseline="Debezium, tuned")
