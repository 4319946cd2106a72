"""Compares what arrived with what committed, and the server's log with the crashes that were provoked."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum


class Defect(Enum):
    LOST = "lost"
    PHANTOM = "phantom"
    REORDERED = "reordered"
    CHANGED_ID = "changed id"
    RESTART = "unprovoked restart"
    DUPLICATE = "duplicate"


@dataclass(frozen=True)
class Event:
    token: str  # unique to one attempt to write, so a rolled-back event never passes for its successor
    key: str
    number: int  # counts the key's commits
    id: str | None  # the ledger does not know that of a captured change
    time: float  # when it was written, or when it arrived


@dataclass(frozen=True)
class Finding:
    defect: Defect
    time: float
    detail: str


def check_events(ledger: Iterable[Event], arrivals: Iterable[Event]) -> Iterator[Finding]:
    """`arrivals` are in the order in which a consumer of each key reads them."""
    committed = {event.token: event for event in ledger}
    first_ids: dict[str, str | None] = {}
    highest: dict[str, int] = {}
    for event in arrivals:
        entry = committed.get(event.token)
        if entry is None or (entry.key, entry.number) != (event.key, event.number):
            yield Finding(Defect.PHANTOM, event.time, f"{event}; the ledger has {entry}")
            continue
        expected_id = entry.id or first_ids.get(event.token, event.id)
        if event.id is None or event.id != expected_id:
            yield Finding(Defect.CHANGED_ID, event.time, f"{event} instead of {expected_id}")
        if event.token in first_ids:
            yield Finding(Defect.DUPLICATE, event.time, event.token)
            continue
        first_ids[event.token] = event.id
        if event.number < highest.get(event.key, 0):
            yield Finding(Defect.REORDERED, event.time, f"{event} after number {highest[event.key]}")
        else:
            highest[event.key] = event.number
    for token, entry in committed.items():
        if token not in first_ids:
            yield Finding(Defect.LOST, entry.time, str(entry))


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
