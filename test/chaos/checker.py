"""Compares what arrived with what committed, and the server's log with the crashes that were provoked."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

Row = dict[str, Any]


class Defect(Enum):
    LOST = "lost"
    PHANTOM = "phantom"
    REORDERED = "reordered"
    CHANGED_ID = "changed id"
    WRONG_ROW = "wrong row"
    RESTART = "unprovoked restart"
    ANNOUNCED = "in a named gap"
    MOVED = "passed in a move"
    DUPLICATE = "duplicate"


HARMLESS = (Defect.ANNOUNCED, Defect.MOVED, Defect.DUPLICATE)


@dataclass(frozen=True)
class Entry:
    """An event that committed, as the ledger has it."""

    token: str  # unique to one attempt to write, so a rolled-back event never passes for its successor
    key: str
    number: int  # counts the key's commits
    id: str | None  # the ledger does not know that of a captured change
    time: float
    xid: int = 0
    only_in_wal: str | None = None  # its table, if no row is left to send it from
    is_delete: bool = False


@dataclass(frozen=True)
class Arrival:
    token: str
    key: str
    number: int
    id: str | None
    time: float
    op: str = "create"
    partition: int = 0
    row: Row | None = None  # the payload, if its table has a mirror


@dataclass(frozen=True)
class Finding:
    defect: Defect
    time: float
    detail: str
    stream: str | None = None


@dataclass
class Gap:
    """A stream stopped for a lost slot. The limits are values of pg_snapshot."""

    stream: str
    notice: str
    since: str  # the old slot had confirmed all that this sees
    until: str | None = None  # the new slot has all that this does not see

    def excuses(self, entry: Entry) -> bool:
        return (
            entry.only_in_wal is not None
            and entry.only_in_wal in self.notice
            and not _sees(self.since, entry.xid)
            and self.until is not None
            and _sees(self.until, entry.xid)
        )


def _sees(snapshot: str, xid: int) -> bool:
    _, end, running = snapshot.split(":")
    return xid < int(end) and str(xid) not in running.split(",")


class _Moves:
    """Kafka orders a key only within a partition, and new partitions send it to another one."""

    def __init__(self, homes: Callable[[str], Collection[int]]) -> None:
        self._homes = homes
        self._partitions: dict[str, int] = {}
        self._times: dict[str, float] = {}

    def note(self, event: Arrival) -> bool:
        """Whether any size of the topic explains the event's partition."""
        homes = self._homes(event.key)
        # A key's first record may already be the one that has moved.
        if len(homes) > 1 and self._partitions.get(event.key) != event.partition:
            self._partitions[event.key], self._times[event.key] = event.partition, event.time
        return event.partition in homes

    def was_under_way(self, entry: Entry) -> bool:
        """Whether the event was written before its key last showed in another partition."""
        return entry.time < self._times.get(entry.key, -math.inf)


def check_events(
    ledger: Iterable[Entry],
    arrivals: Iterable[Arrival],
    gaps: Sequence[Gap] = (),
    homes: Callable[[str], Collection[int]] = lambda _: (0,),
) -> Iterator[Finding]:
    """`arrivals` are in the order in which they were stored. `homes` gives a key's possible partitions."""
    committed = {entry.token: entry for entry in ledger}
    first_ids: dict[str, str | None] = {}
    highest: dict[str, int] = {}
    moves = _Moves(homes)
    for event in arrivals:
        entry = committed.get(event.token)
        if entry is None or (entry.key, entry.number) != (event.key, event.number):
            yield Finding(Defect.PHANTOM, event.time, f"{event}; the ledger has {entry}")
            continue
        if not moves.note(event):
            yield Finding(Defect.REORDERED, event.time, f"{event} is not in its key's partition")
        # A snapshot is no copy of the change that wrote its row, and may come ahead of earlier changes.
        if event.op == "snapshot":
            continue
        expected_id = entry.id or first_ids.get(event.token, event.id)
        if event.id is None or event.id != expected_id:
            yield Finding(Defect.CHANGED_ID, event.time, f"{event} instead of {expected_id}")
        if event.token in first_ids:
            yield Finding(Defect.DUPLICATE, event.time, event.token)
            continue
        first_ids[event.token] = event.id
        if event.number < highest.get(event.key, 0):
            defect = Defect.MOVED if moves.was_under_way(entry) else Defect.REORDERED
            yield Finding(defect, event.time, f"{event} after number {highest[event.key]}")
        else:
            highest[event.key] = event.number
    for token, entry in committed.items():
        if token not in first_ids:
            is_announced = any(gap.excuses(entry) for gap in gaps)
            yield Finding(Defect.ANNOUNCED if is_announced else Defect.LOST, entry.time, str(entry))


def check_mirror(
    table: Mapping[str, Row], ledger: Iterable[Entry], arrivals: Iterable[Arrival], gaps: Sequence[Gap] = ()
) -> Iterator[Finding]:
    """A consumer applies the events that have a row by key, and must end with the table."""
    last_entries = {entry.key: entry for entry in sorted(ledger, key=lambda entry: entry.number)}
    applied: dict[str, Arrival] = {}
    seen = set()
    for event in arrivals:
        if event.row is None or (event.id in seen and event.op != "snapshot"):
            continue
        seen.add(event.id)
        # Two partitions are read in no order, so between them a consumer has to go by the row's version.
        before = applied.get(event.key)
        if not before or before.partition == event.partition or before.number < event.number:
            applied[event.key] = event
    for key in sorted(table.keys() | applied.keys()):
        row = applied[key].row if key in applied and applied[key].op != "delete" else None
        last = last_entries.get(key)
        missed_its_delete = last and last.is_delete and any(gap.excuses(last) for gap in gaps)
        if row != table.get(key) and not missed_its_delete:
            detail = f"{key}: the mirror has {row}, and the table {table.get(key)}"
            yield Finding(Defect.WRONG_ROW, last.time if last else 0, detail)


# A background worker may exit with 1; the postmaster takes any higher code for a crash.
_DEATH = re.compile(r"\(PID (\d+)\) (?:was terminated by signal (\d+)|exited with exit code (?![01]\b))")
_RESTART = "terminating any other active server processes"


def unprovoked_restarts(log: str, victims: Collection[int]) -> Iterator[str]:
    """The cause of each crash in a server's log, other than a SIGKILL of one of `victims`."""
    is_explained = False
    for line in log.splitlines():
        if " postmaster: " not in line:
            continue
        if death := _DEATH.search(line):
            is_explained = True
            if int(death[1]) not in victims or death[2] != "9":
                yield line
        elif _RESTART in line:
            if not is_explained:
                yield line
            is_explained = False
