"""A stream into a webhook that can stop answering, and what a test needs to watch it stall."""

from __future__ import annotations

from typing import Any

from harness.database import Database
from harness.streams import call, emit_numbers, numbers
from harness.waiting import wait_until
from harness.web import SILENCE, Receiver

# So that a test need not wait long for horizons and retention.
BRISK = {"outbox.horizon_interval": "20ms", "outbox.retention_interval": "20ms"}
# Together these are more than a relay holds unanswered.
BULK = 300


def emit_bulk(db: Database, event_type: str, first: int) -> list[int]:
    """Emit, in one transaction, enough to make a stalled relay stop in the middle of it."""
    db.execute(
        "SELECT count(outbox.emit(%s, jsonb_build_object('n', n, 'filler', repeat('x', 70000)), key => n))"
        " FROM generate_series(%s::int, %s::int) n",
        [event_type, first, first + BULK - 1],
    )
    return list(range(first, first + BULK))


def slots(db: Database) -> list[str]:
    """The names of the database's slots."""
    return db.column("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")


def wait_for_error(db: Database, stream: str, text: str) -> None:
    wait_until(lambda: text in (db.status(stream)["last_error"] or ""), explain=lambda: db.status(stream))


def wait_for_scheduler_steps(db: Database, seconds: float = 1.5) -> None:
    """Return once the scheduler has had its turn at all that is due, to show what it leaves undone."""
    start = db.value("SELECT clock_timestamp()")
    query = (
        "SELECT true FROM pg_stat_activity WHERE backend_type = 'pg_outbox scheduler' AND datname = %s"
        " AND state_change > greatest(backend_start, %s) + make_interval(secs => %s)"
    )
    wait_until(lambda: db.value(query, [db.name, start, seconds]))


class StalledStream:
    """Creates a sink and a stream, both called `name`. The sink reads requests and never answers."""

    def __init__(self, db: Database, receiver: Receiver, name: str = "s") -> None:
        self.db = db
        self.name = name
        self.receiver = receiver
        receiver.rule = SILENCE
        call(db, "create_sink", name, "http", {"url": receiver.url})
        call(db, "create_stream", name, name, "{*}")

    def wait_for_request(self) -> dict[str, Any]:
        """Return the status once the sink has been sent something."""
        wait_until(lambda: self.receiver.requests, explain=lambda: str(self.db.status(self.name)))
        return self.db.status(self.name)

    def answer(self) -> None:
        """Answer later requests. Those that hang stay unanswered."""
        self.receiver.rule = None

    def numbers(self) -> list[int]:
        """What the sink has accepted, sorted, once everything committed so far is settled."""
        self.db.wait_for_delivery(self.name)
        return sorted(numbers([request.json() for request in self.receiver.accepted]))


def stall(db: Database, receiver: Receiver, phase: str) -> tuple[StalledStream, list[int]]:
    """Return a stream that is stuck in `phase`, and the numbers of the events of type "e" that it owes."""
    if phase == "catch-up":
        owed = emit_bulk(db, "e", 1)
        stream = StalledStream(db, receiver)
        assert stream.wait_for_request()["state"] == "catching_up"
        return stream, owed
    stream = StalledStream(db, receiver)
    db.wait_for_delivery("s")
    if phase == "large transaction":
        owed = emit_bulk(db, "e", 1)
    else:
        emit_numbers(db, "e", 1, 1)
        owed = [1]
    stream.wait_for_request()
    return stream, owed
