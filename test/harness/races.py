"""Holds a worker at a chosen step, so that a test can commit something just then."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.database import Database
from harness.waiting import wait_until


def worker_pid(db: Database, kind: str) -> int | None:
    """Of the database's only relay, or of its scheduler."""
    pid: int | None = db.value(
        "SELECT pid FROM pg_stat_activity WHERE backend_type = %s AND datname = current_database()",
        [f"pg_outbox {kind}"],
    )
    return pid


def is_waiting_for_lock(db: Database, pid: int | None, locktype: str = "relation") -> bool:
    query = "SELECT count(*) FROM pg_locks WHERE pid = %s AND locktype = %s AND NOT granted"
    return bool(db.value(query, [pid, locktype]))


def wait_for_blocked_relay(db: Database, locktype: str = "relation") -> None:
    wait_until(lambda: is_waiting_for_lock(db, worker_pid(db, "relay"), locktype))


@contextmanager
def frozen(db: Database, kind: str) -> Iterator[int]:
    """Stop a worker between its transactions, and give its pid."""
    pid: int = wait_until(lambda: worker_pid(db, kind))

    def stop() -> bool:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: "State:\tT" in Path(f"/proc/{pid}/status").read_text())
        if not db.value("SELECT count(*) FROM pg_locks WHERE pid = %s", [pid]):
            return True
        os.kill(pid, signal.SIGCONT)
        return False

    wait_until(stop)
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGCONT)
