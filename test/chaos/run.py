"""One run: start everything, inject the faults under load, let the stream drain, and check."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone

from chaos.checker import Defect, Event, Finding, check_events, unprovoked_restarts
from chaos.faults import Injector, Strike
from chaos.load import Actor, Administrator, Writer
from chaos.report import Report
from chaos.schedule import schedule
from chaos.servers import PATIENCE, STREAM, Servers
from harness.database import Database
from harness.kafka import Kafka, Record
from harness.streams import call

WRITERS = 3
TOPIC = "chaos"
TOPIC_SETTINGS = {"min.insync.replicas": 2, "message.timestamp.type": "LogAppendTime"}
# A broker that has come back leads partitions again before its next turn.
BROKER_SETTINGS = {"leader.imbalance.check.interval.seconds": 10}


@dataclass
class Outcome:
    report: Report = field(default_factory=Report)
    ledger: list[Event] = field(default_factory=list)
    arrivals: list[Event] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)


def run(seed: int, faults: int, on_strike: Callable[[int, Strike], None] = lambda *_: None) -> Outcome:
    outcome = Outcome()
    report = outcome.report
    with Kafka(3, properties=BROKER_SETTINGS) as kafka, Servers() as servers:
        _create_stream(servers, kafka)
        writers = [Writer(servers, seed, f"writer{number}") for number in range(WRITERS)]
        burster = Writer(servers, seed, "burster")
        actors = [*writers, Administrator(servers, seed, "administrator")]
        with Injector(servers, kafka, TOPIC, burster) as injector:
            with _noting_errors(report), _running(actors, servers):
                for fault in schedule(seed, faults):
                    report.strikes.append(injector.inject(fault))
                    on_strike(len(report.strikes), report.strikes[-1])
            with _noting_errors(report), servers.connect() as db:
                injector.await_brokers()
                db.wait_for_delivery(STREAM, PATIENCE)
        with _noting_errors(report), servers.connect() as db:
            outcome.ledger = _read_ledger(db)
            report.purged = len(outcome.ledger) - _retained_rows(db)
            outcome.arrivals = [_event_of(record) for record in kafka.scan(TOPIC, PATIENCE + faults)]
    outcome.logs = servers.logs
    _judge(outcome, [*actors, burster], injector.victims)
    return outcome


def _create_stream(servers: Servers, kafka: Kafka) -> None:
    kafka.create_topic(TOPIC, partitions=6, config=TOPIC_SETTINGS)
    with servers.connect() as db:
        # Lingering keeps events in flight for most of the time.
        call(db, "create_sink", "kafka", "kafka", {"bootstrap.servers": kafka.bootstrap, "linger.ms": 25})
        call(db, "create_stream", STREAM, "kafka", "{*}", topic=TOPIC)


@contextmanager
def _noting_errors(report: Report) -> Iterator[None]:
    """A run that breaks off still has a ledger and logs worth checking."""
    try:
        yield
    except Exception:
        report.errors.append(traceback.format_exc())


@contextmanager
def _running(actors: Sequence[Actor], servers: Servers) -> Iterator[None]:
    for actor in actors:
        actor.start()
    try:
        yield
    finally:
        for actor in actors:
            actor.stop()
        # One may be waiting for a transaction that another has left prepared.
        deadline = time.monotonic() + PATIENCE
        unfinished = list(actors)
        while unfinished:
            actor = unfinished.pop(0)
            actor.join(0.1)
            if not actor.is_alive():
                with servers.connect() as db:
                    actor.tidy_up(db)
            elif time.monotonic() < deadline:
                unfinished.append(actor)
            else:
                raise AssertionError(f"{actor.name} is stuck")


def _read_ledger(db: Database) -> list[Event]:
    query = "SELECT token, key, number, id::text, extract(epoch FROM written_at)::float FROM ledger"
    return [Event(*row) for row in db.rows(query)]


def _retained_rows(db: Database) -> int:
    outboxes = db.column("SELECT outbox::text FROM outbox.event_types")
    return sum(db.value(f"SELECT count(*) FROM {outbox}") for outbox in outboxes)


def _event_of(record: Record) -> Event:
    payload, event_id = record.json(), record.headers.get("id")
    key = (record.key or b"").decode()
    return Event(
        payload["token"],
        key,
        payload["number"],
        event_id.decode() if event_id else None,
        record.timestamp / 1000,
    )


def _judge(outcome: Outcome, actors: Sequence[Actor], victims: set[int]) -> None:
    report = outcome.report
    report.committed = len(outcome.ledger)
    report.findings += check_events(outcome.ledger, outcome.arrivals)
    for log in outcome.logs:
        report.findings += [
            Finding(Defect.RESTART, _time_of(line), line) for line in unprovoked_restarts(log, victims)
        ]
    tokens = {event.token for event in outcome.ledger}
    for actor in actors:
        report.load += actor.done
        report.errors += actor.errors
        if isinstance(actor, Writer) and (forgotten := sorted(set(actor.acknowledged) - tokens)):
            report.errors.append(f"the ledger lacks {len(forgotten)} committed events: {forgotten[:50]}")


def _time_of(log_line: str) -> float:
    return datetime.fromisoformat(log_line.partition(" UTC")[0]).replace(tzinfo=timezone.utc).timestamp()
