"""`make demo`: from a commit to a consumer, on servers that are thrown away afterwards."""

import argparse
import json
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from harness.cluster import Cluster
from harness.database import Database
from harness.kafka import Kafka, why_unavailable
from harness.nakadi import Nakadi

EVENT_TYPE = "order.changed"

ORDERS = [
    "INSERT INTO orders VALUES (1, 'Ada', 79.90, 'created'), (2, 'Grace', 12.50, 'created')",
    "UPDATE orders SET status = 'paid' WHERE id = 1",
    "BEGIN; INSERT INTO orders VALUES (3, 'never sent', 0, 'created'); ROLLBACK",
    "DELETE FROM orders WHERE id = 2",
]
EVENT_COUNT = 4


@dataclass(frozen=True)
class Destination:
    description: str
    options: dict[str, str]
    read: Callable[[], list[str]]


@contextmanager
def kafka_destination(_: Cluster) -> Iterator[Destination]:
    heading("Starting a throwaway Kafka")
    with Kafka() as kafka:
        kafka.create_topic(EVENT_TYPE)

        def read() -> list[str]:
            return [
                f"key={text(record.key)} op={text(record.headers['op'])} id={text(record.headers['id'])}\n"
                f"    {text(record.value)}"
                for record in kafka.read_all(EVENT_TYPE)
            ]

        yield Destination(f"a consumer of topic {EVENT_TYPE}", {"bootstrap.servers": kafka.bootstrap}, read)


@contextmanager
def file_destination(cluster: Cluster) -> Iterator[Destination]:
    path = cluster.folder / "events.jsonl"
    yield Destination("a reader of the file", {"path": str(path)}, lambda: path.read_text().splitlines())


@contextmanager
def nakadi_destination(_: Cluster) -> Iterator[Destination]:
    heading("Starting the tests' stand-in for Nakadi")
    with Nakadi() as nakadi:
        nakadi.create_event_type(EVENT_TYPE, "data")

        def read() -> list[str]:
            return [json.dumps(event) for event in nakadi.events(EVENT_TYPE)]

        yield Destination(f"a subscriber to {EVENT_TYPE}", {"url": nakadi.url}, read)


DESTINATIONS: dict[str, Callable[[Cluster], AbstractContextManager[Destination]]] = {
    "kafka": kafka_destination,
    "file": file_destination,
    "nakadi": nakadi_destination,
}


def text(value: bytes | None) -> str:
    return (value or b"").decode()


def heading(title: str) -> None:
    print(f"\n-- {title}", flush=True)


def show_and_run(db: Database, *statements: str) -> None:
    for statement in statements:
        print(f"{statement};", flush=True)
        db.execute(statement)


def demonstrate(db: Database, sink: str, destination: Destination) -> None:
    heading("Setting up")
    show_and_run(
        db,
        "CREATE TABLE orders (id bigint PRIMARY KEY, customer text, total numeric(10, 2), status text)",
        "CREATE EXTENSION pg_outbox",
        f"SELECT outbox.capture('orders', '{EVENT_TYPE}')",
        f"SELECT outbox.create_sink('bus', '{sink}', '{json.dumps(destination.options)}')",
        f"SELECT outbox.create_stream('orders', 'bus', '{{{EVENT_TYPE}}}')",
    )
    db.wait_for_state("orders", "streaming")

    heading("Writing orders")
    show_and_run(db, *ORDERS)
    db.wait_for_delivery("orders")

    heading(f"What {destination.description} sees")
    events = destination.read()
    print("\n".join(events))
    if len(events) != EVENT_COUNT:
        raise SystemExit(f"expected {EVENT_COUNT} events")

    heading("From outbox.status")
    status = db.status("orders")
    print(
        ", ".join(f"{column}: {status[column]}" for column in ("stream", "state", "delivered", "last_error"))
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="make demo SINK=", description=__doc__)
    parser.add_argument("sink", choices=DESTINATIONS)
    sink = parser.parse_args().sink
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sink == "kafka" and (reason := why_unavailable()):
        heading(f"Kafka cannot be had here, so this demo uses the file sink instead\n{reason}")
        sink = "file"

    heading("Starting a throwaway PostgreSQL")
    with Cluster() as cluster, DESTINATIONS[sink](cluster) as destination, cluster.database() as db:
        demonstrate(db, sink, destination)
    heading("Stopped and removed everything that was started")


if __name__ == "__main__":
    main()
