"""Watches the private memory and the CPU time of a stream's relay and sender."""

import os
import threading
import time

from bench.usage import cpu_ticks, private_bytes
from harness.database import Database

INTERVAL = 0.02
MEGABYTE = 1_000_000


class Footprint:
    """Samples for as long as its `with` block lasts."""

    def __init__(self, db: Database, stream: str) -> None:
        self._db = db.connect()
        self._stream = stream
        self._samples: list[tuple[float, int]] = []
        self._ticks: dict[int, int] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Footprint":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._db.close()

    @property
    def cpu_seconds(self) -> float:
        return sum(self._ticks.values()) / os.sysconf("SC_CLK_TCK")

    @property
    def processes(self) -> int:
        """Two, unless one was replaced."""
        return len(self._ticks)

    def peak(self, start: float = 0, end: float = float("inf")) -> float:
        """In MB, between two readings of `time.monotonic`."""
        return max(size for moment, size in self._samples if start <= moment <= end) / MEGABYTE

    def _watch(self) -> None:
        pids: list[int] = []
        while True:
            is_last = self._done.wait(INTERVAL)
            if len(pids) < 2:
                status = self._db.status(self._stream)
                pids = [pid for pid in (status["relay_pid"], status["sender_pid"]) if pid]
            try:
                self._samples.append((time.monotonic(), sum(self._sample(pid) for pid in pids)))
            except (FileNotFoundError, ProcessLookupError):
                pids = []
            if is_last:
                return

    def _sample(self, pid: int) -> int:
        self._ticks[pid] = cpu_ticks(pid)
        return private_bytes(pid)
