"""The operator on duty: resumes a stream that has stopped, and notes the gap that it names."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from chaos.checker import Gap
from chaos.schedule import STREAMS
from chaos.servers import PATIENCE
from harness.database import Database
from harness.streams import call

Status = dict[str, Any]

# The statement's snapshot is older than the position, so all that it sees has committed before that.
_LOOK = """
    SELECT s.*, pg_current_snapshot()::text AS snapshot,
           (pg_current_wal_insert_lsn() - '0/0')::bigint AS lsn,
           (confirmed_flush_lsn - '0/0')::bigint AS confirmed
    FROM outbox.status s LEFT JOIN pg_replication_slots USING (slot_name)"""


class Watch:
    """All waiting goes through here, so that no stream stays stopped while the run waits for another."""

    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self._marks: dict[str, deque[tuple[int, str]]] = {stream: deque() for stream in STREAMS}
        self._settled = dict.fromkeys(STREAMS, "1:1:")  # a snapshot of what the slot has confirmed
        self._open_gaps: dict[str, Gap] = {}
        self._chores: list[tuple[float, Callable[[Database], object]]] = []

    def later(self, seconds: float, chore: Callable[[Database], object]) -> None:
        self._chores.append((time.monotonic() + seconds, chore))

    def finish_chores(self, db: Database) -> None:
        while self._chores:
            self._chores.pop(0)[1](db)

    def look(self, db: Database) -> dict[str, Status]:
        for due in [chore for chore in self._chores if chore[0] < time.monotonic()]:
            self._chores.remove(due)
            due[1](db)
        statuses = {status["stream"]: status for status in db.dicts(_LOOK)}
        for stream, status in statuses.items():
            if status["state"] == "stopped":
                self._note_stop(status)
                call(db, "resume_stream", stream)
            elif status["state"] in ("catching_up", "streaming") and status["confirmed"]:
                self._note_progress(db, status)
        return statuses

    def wait(self, db: Database, stream: str, condition: Callable[[Status], object]) -> Status:
        """Looks more often than `wait_until`, which would miss most catch-ups."""
        start = time.monotonic()
        while not condition(status := self.look(db)[stream]):
            if (waited := time.monotonic() - start) > PATIENCE:
                raise AssertionError(f"stream {stream} did not recover: {status}")
            time.sleep(min(0.02 + waited / 10, 0.2))
        return status

    def wait_for_delivery(self, db: Database, stream: str) -> None:
        self.wait(db, stream, lambda _: call(db, "wait_for_delivery", stream, "1s"))

    def pause(self, db: Database, stream: str) -> None:
        """Once the relay is gone, nothing can stop the stream, so `resume_stream` hides no stop."""

        def is_paused(status: Status) -> bool:
            if status["state"] != "paused":
                call(db, "pause_stream", stream)  # again, if a stop had to be resumed meanwhile
            return bool(status["state"] == "paused" and not status["relay_pid"])

        self.wait(db, stream, is_paused)
        self.wait(db, stream, is_paused)  # the first look's snapshot may be older than the relay's end

    def _note_stop(self, status: Status) -> None:
        stream, notice = status["stream"], status["last_error"]
        if "may be missing" not in notice:
            raise AssertionError(f"stream {stream} has stopped: {status}")
        if gap := self._open_gaps.get(stream):
            gap.notice += f"\n{notice}"
        else:
            self._open_gaps[stream] = Gap(stream, notice, self._settled[stream])
            self.gaps.append(self._open_gaps[stream])

    def _note_progress(self, db: Database, status: Status) -> None:
        stream = status["stream"]
        if gap := self._open_gaps.pop(stream, None):
            gap.until = db.value("SELECT pg_current_snapshot()::text")
        marks = self._marks[stream]
        marks.append((status["lsn"], status["snapshot"]))
        while status["state"] == "streaming" and marks and marks[0][0] <= status["confirmed"]:
            self._settled[stream] = marks.popleft()[1]
