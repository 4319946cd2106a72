"""Holds a worker at a chosen step, so that a test can commit something just then."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.database import Database
from harness.machine import give_to_server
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


@dataclass
class InjectionPoint:
    path: Path

    def wait(self) -> int:
        """Return the pid of the first worker that is held here, once there is one."""
        pids = wait_until(
            lambda: self.path.read_text().split(), explain=lambda: f"no worker came to {self.path.name}"
        )
        return int(pids[0])


@contextmanager
def held_at(db: Database, name: str) -> Iterator[InjectionPoint]:
    """Until the block ends, the database's workers wait at `worker::injection_point(name)`."""
    oid = db.value("SELECT oid FROM pg_database WHERE datname = current_database()")
    path = db.cluster.folder / f"{oid}.{name}"
    path.touch(exist_ok=False)
    try:
        yield InjectionPoint(give_to_server(path))
    finally:
        path.unlink()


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
