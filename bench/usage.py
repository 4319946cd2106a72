"""The CPU time and the private memory of a group of processes."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


class Usage:
    """`running` exist already, and count from now on. Those that `sample` adds count from their start."""

    def __init__(self, running: Iterable[int] = ()) -> None:
        self._before = {pid: cpu_ticks(pid) for pid in running}
        self._ticks = dict(self._before)
        self.peak_bytes = 0

    def sample(self, started: Iterable[int] = ()) -> None:
        size = 0
        for pid in {*self._ticks, *started}:
            with suppress(FileNotFoundError, ProcessLookupError):
                self._ticks[pid] = cpu_ticks(pid)
                size += private_bytes(pid)
        self.peak_bytes = max(self.peak_bytes, size)

    @property
    def cpu_seconds(self) -> float:
        return (sum(self._ticks.values()) - sum(self._before.values())) / os.sysconf("SC_CLK_TCK")


def cpu_ticks(pid: int) -> int:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def cpu_nanoseconds(pid: int) -> int:
    """Exact while the process sleeps. While it runs, it lags by up to a tick."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])


def private_bytes(pid: int) -> int:
    private = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(private[1]) * 1024 if private else 0
