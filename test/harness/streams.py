"""A stream into a file, which most tests of the relay need."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from harness import machine
from harness.database import Database
from harness.waiting import wait_until


def call(db: Database, function: str, *args: Any, **named: Any) -> Any:
    """Call outbox.`function`. Dictionaries are passed as JSON, and all values as untyped literals."""

    def literal(value: Any) -> sql.Composable:
        if isinstance(value, dict):
            return sql.Literal(json.dumps(value))
        return sql.Literal("{" + ",".join(value) + "}" if isinstance(value, list) else value)

    arguments = [literal(value) for value in args]
    arguments += [sql.SQL("{} => {}").format(sql.Identifier(k), literal(v)) for k, v in named.items()]
    name = sql.Identifier("outbox", function)
    return db.value(sql.SQL("SELECT {}({})").format(name, sql.SQL(", ").join(arguments)))


def refusal(db: Database, statement: str) -> str:
    """The message and the hint of the error that the statement must give."""
    try:
        db.execute(statement)
    except psycopg.Error as error:
        assert error.diag.message_hint, error
        return f"{error.diag.message_primary} {error.diag.message_hint}"
    raise AssertionError(f"not refused: {statement}")


def emit_numbers(db: Database, event_type: str, first: int, last: int, keys: int = 1) -> None:
    """Emit {"n": first} to {"n": last} in one statement."""
    db.execute(
        "SELECT count(outbox.emit(%s, jsonb_build_object('n', n), key => n %% %s))"
        " FROM generate_series(%s::int, %s::int) n",
        [event_type, keys, first, last],
    )


def await_horizons(db: Database, stream: str, table: str) -> None:
    """Return once the stream has stored that it has delivered every row of the table."""
    passed = f"""SELECT bool_and(coalesce(horizon > outbox._full_xid(t.xmin), false))
                 FROM {table} t LEFT JOIN outbox._progress h ON member = t.tableoid AND stream = %s"""
    wait_until(lambda: db.value(passed, [stream]))


def payloads(events: list[Any]) -> list[Any]:
    return [event["data"] for event in events]


def numbers(events: list[Any]) -> list[int]:
    return [payload["n"] for payload in payloads(events)]


def first_copies_by_key(events: list[Any]) -> dict[str, list[int]]:
    by_key = defaultdict(list)
    for event in {event["id"]: event for event in events}.values():
        by_key[event["partitionkey"]].append(event["data"]["n"])
    return by_key


class FileStream:
    """Creates a file sink and a stream, both called `name`. Takes the arguments of create_stream."""

    def __init__(
        self, db: Database, folder: Path, event_types: str = "{*}", name: str = "s", **settings: Any
    ) -> None:
        self.db = db
        self.name = name
        self.path = folder / f"{name}.jsonl"
        call(db, "create_sink", name, "file", {"path": str(self.path)})
        call(db, "create_stream", name, name, event_types, **settings)

    def written(self) -> list[Any]:
        """What is in the file now."""
        return machine.json_lines(self.path)

    def events(self, timeout: float = 30) -> list[Any]:
        """What is in the file once everything committed so far is settled."""
        self.db.wait_for_delivery(self.name, timeout)
        return self.written()

    def numbers(self) -> list[int]:
        return numbers(self.events())

    def status(self) -> dict[str, Any]:
        return self.db.status(self.name)

    def start(self) -> FileStream:
        """Wait until the slot exists and the catch-up is over."""
        self.db.wait_for_delivery(self.name)
        return self

    def pause(self) -> None:
        """Return once the relay has gone."""
        call(self.db, "pause_stream", self.name)
        wait_until(lambda: self.status()["relay_pid"] is None, explain=lambda: str(self.status()))

    def resume(self) -> None:
        call(self.db, "resume_stream", self.name)

    def hand_over(self, tables: str) -> str:
        """To a new role, which may read the tables. Return its name."""
        role = f"reader_{self.db.name}"
        self.db.execute(f"CREATE ROLE {role}; GRANT SELECT ON {tables} TO {role}")
        call(self.db, "grant_sink", self.name, role)
        call(self.db, "alter_stream", self.name, owner=role)
        self.start()
        return role

    def drop_slot(self) -> None:
        """Pause the stream, and take its slot away."""
        self.pause()
        self.db.execute("SELECT pg_drop_replication_slot(%s)", [self.status()["slot_name"]])
