"""What tests of publishers and backfills share."""

from __future__ import annotations

from typing import Any

from harness.database import Database
from harness.waiting import wait_until


def wait_for_row(db: Database, view: str, condition: str) -> dict[str, Any]:
    """Return the first row of outbox.`view` that meets `condition`, once there is one."""
    return wait_until(
        lambda: db.dicts(f"SELECT * FROM outbox.{view} WHERE {condition}"),
        explain=lambda: db.dicts(f"SELECT * FROM outbox.{view}"),
    )[0]


class Gate:
    """Creates public.gate(), which is true, but holds up whoever calls it until the gate is opened."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self._keeper = db.connect()
        self._keeper.execute("""
            CREATE FUNCTION public.gate() RETURNS boolean SET lock_timeout = 0
            RETURN pg_advisory_xact_lock_shared(1) IS NOT NULL;
            SELECT pg_advisory_lock(1)""")

    def waiting(self) -> list[int]:
        return self.db.column("SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")

    def wait_for_arrival(self) -> int:
        return wait_until(self.waiting)[0]

    def open(self) -> None:
        self._keeper.close()
