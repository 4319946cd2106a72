"""Holds a worker at a chosen step, so that a test can commit something just then."""

from __future__ import annotations

import os
import signal
import threading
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


def freeze(db: Database, pid: int) -> None:
    """Stop a worker with SIGSTOP while it sleeps between transactions, so that it holds nobody up."""
    is_asleep = """
        SELECT wait_event_type = 'Extension' AND NOT EXISTS (SELECT FROM pg_locks WHERE pid = a.pid)
        FROM pg_stat_activity a WHERE pid = %s"""

    def is_stopped() -> bool:
        return "State:\tT" in Path(f"/proc/{pid}/status").read_text()

    def stop() -> bool:
        os.kill(pid, signal.SIGSTOP)
        wait_until(is_stopped)
        # If it was stopped with a lightweight lock, the query may wait for that, and cannot be cancelled.
        rescue = threading.Timer(1, os.kill, [pid, signal.SIGCONT])
        rescue.start()
        try:
            is_harmless = db.value(is_asleep, [pid])
        finally:
            rescue.cancel()
            rescue.join()
        if is_harmless and is_stopped():
            return True
        os.kill(pid, signal.SIGCONT)
        return False

    wait_until(stop)


@contextmanager
def frozen(db: Database, kind: str) -> Iterator[int]:
    """Freeze a worker until the block ends, and give its pid. Even a request to stop has to wait."""
    pid: int = wait_until(lambda: worker_pid(db, kind))
    freeze(db, pid)
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGCONT)
