"""Which faults a seed stands for, and when each of them strikes."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import islice


class Kind(Enum):
    KILL_SENDER = "sender SIGKILL"
    SEGFAULT_SENDER = "sender SIGSEGV"
    TERMINATE_RELAY = "relay SIGTERM"
    KILL_RELAY = "relay SIGKILL"
    CRASH_SERVER = "server crash"
    RESTART_FAST = "fast restart"
    RESTART_IMMEDIATE = "immediate restart"
    KILL_BROKER = "broker SIGKILL"
    FREEZE_BROKER = "broker freeze"
    DROP_SLOT = "slot drop"
    PROMOTE = "promotion"


class Moment(Enum):
    FLOWING = "once events flow again"
    BURST = "right after a large commit"
    RECOVERY = "while the stream recovers from the previous fault"


# Of every hundred faults. The rare ones take seconds each.
SHARES = {
    Kind.KILL_SENDER: 22,
    Kind.SEGFAULT_SENDER: 15,
    Kind.TERMINATE_RELAY: 25,
    Kind.KILL_RELAY: 6,
    Kind.CRASH_SERVER: 3,
    Kind.RESTART_FAST: 4,
    Kind.RESTART_IMMEDIATE: 3,
    Kind.KILL_BROKER: 1,
    Kind.FREEZE_BROKER: 2,
    Kind.DROP_SLOT: 17,
    Kind.PROMOTE: 2,
}

LOSES_SLOT = (Kind.DROP_SLOT, Kind.PROMOTE)


@dataclass(frozen=True)
class Fault:
    kind: Kind
    moment: Moment
    delay: float  # seconds of undisturbed flow beforehand
    burst: int  # events
    broker: int
    downtime: float  # of the broker, in seconds; its session times out after 4


def schedule(seed: int, count: int) -> list[Fault]:
    """It opens with one fault of each kind, and a longer schedule of the same seed only adds to it."""
    return list(islice(_faults(random.Random(seed)), count))


def _faults(dice: random.Random) -> Iterator[Fault]:
    deck = list(Kind)
    previous = None
    while True:
        dice.shuffle(deck)
        for kind in deck:
            weights = (1, 1, 8) if previous in LOSES_SLOT else (5, 3, 2)
            yield Fault(
                kind,
                moment=dice.choices(list(Moment), weights)[0],
                delay=dice.uniform(0, 0.3),
                burst=dice.randint(100, 800),
                broker=dice.randint(1, 3),
                downtime=dice.uniform(0.5, 6),
            )
            previous = kind
        deck = [kind for kind, share in SHARES.items() for _ in range(share)]
