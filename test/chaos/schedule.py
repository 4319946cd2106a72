"""Which faults a seed stands for, and when each of them strikes."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import islice

# The first three carry the same outboxes. The last has the tables whose events only the WAL holds.
KAFKA, WEBHOOK, NAKADI, CDC = STREAMS = ("kafka", "webhook", "nakadi", "cdc")
OUTBOX_STREAMS = (KAFKA, WEBHOOK, NAKADI)


class Kind(Enum):
    KILL_SENDER = "sender SIGKILL"
    SEGFAULT_SENDER = "sender SIGSEGV"
    TERMINATE_RELAY = "relay SIGTERM"
    KILL_RELAY = "relay SIGKILL"
    CRASH_SERVER = "server crash"
    RESTART_FAST = "fast restart"
    RESTART_IMMEDIATE = "immediate restart"

    DROP_SLOT = "slot drop"
    PROMOTE = "promotion"

    SMALL_DISK = "small disk"

    REFUSE = "retriable error"
    REFUSE_FIRST_BATCH = "error on a first batch"
    FAIL_AFTER_STORING = "error after storing"
    DELAY_REPLY = "delayed reply"
    DROP_REPLY = "dropped reply"
    BLACK_HOLE = "black hole"
    HALF_CLOSE = "half-close"

    KILL_BROKER = "broker SIGKILL"
    FREEZE_BROKER = "broker freeze"
    MOVE_LEADERS = "leader change"
    ADD_PARTITIONS = "new Kafka partitions"
    STORE_IN_PART = "Nakadi stores in part"
    CHANGE_NAKADI_TYPE = "Nakadi type change"

    PAUSE = "pause"
    REVOKE = "REVOKE and GRANT"
    CHANGE_OWNER = "new owner"
    CHANGE_EVENT_TYPES = "event types"
    ATTACH_PARTITION = "partition attached"
    DETACH_PARTITION = "partition detached"
    DROP_PARTITION = "partition dropped"
    TRUNCATE = "TRUNCATE"
    DELETE = "DELETE"
    REPACK = "pg_repack"


KINDS = frozenset(Kind)

# Of every 200 faults, by group. The rare ones take seconds each.
GROUPS = {
    "process": {
        Kind.KILL_SENDER: 22,
        Kind.SEGFAULT_SENDER: 12,
        Kind.TERMINATE_RELAY: 24,
        Kind.KILL_RELAY: 5,
        Kind.CRASH_SERVER: 3,
        Kind.RESTART_FAST: 3,
        Kind.RESTART_IMMEDIATE: 3,
    },
    "slot": {Kind.DROP_SLOT: 22, Kind.PROMOTE: 2},
    "disk": {Kind.SMALL_DISK: 1},
    "wire": {
        Kind.REFUSE: 12,
        Kind.REFUSE_FIRST_BATCH: 8,
        Kind.FAIL_AFTER_STORING: 8,
        Kind.DELAY_REPLY: 8,
        Kind.DROP_REPLY: 8,
        Kind.BLACK_HOLE: 4,
        Kind.HALF_CLOSE: 6,
    },
    "broker": {
        Kind.KILL_BROKER: 1,
        Kind.FREEZE_BROKER: 2,
        Kind.MOVE_LEADERS: 1,
        Kind.ADD_PARTITIONS: 1,
        Kind.STORE_IN_PART: 4,
        Kind.CHANGE_NAKADI_TYPE: 2,
    },
    "administrator": {
        Kind.PAUSE: 4,
        Kind.REVOKE: 5,
        Kind.CHANGE_OWNER: 4,
        Kind.CHANGE_EVENT_TYPES: 5,
        Kind.ATTACH_PARTITION: 4,
        Kind.DETACH_PARTITION: 3,
        Kind.DROP_PARTITION: 3,
        Kind.TRUNCATE: 4,
        Kind.DELETE: 4,
        Kind.REPACK: 2,
    },
}
SHARES = {kind: share for group in GROUPS.values() for kind, share in group.items()}

OF_BROKERS = (Kind.ADD_PARTITIONS, Kind.MOVE_LEADERS, Kind.FREEZE_BROKER, Kind.KILL_BROKER)
LOSES_SLOT = (Kind.DROP_SLOT, Kind.PROMOTE, Kind.SMALL_DISK)
# These must show what they do with undelivered events, so they always meet a backlog at first.
REMOVES_ROWS = (Kind.DETACH_PARTITION, Kind.DROP_PARTITION, Kind.TRUNCATE, Kind.DELETE, Kind.REPACK)

_TARGETS: dict[Kind, tuple[str, ...]] = {
    **dict.fromkeys([*GROUPS["administrator"], Kind.SMALL_DISK], OUTBOX_STREAMS),
    **dict.fromkeys([*GROUPS["broker"], Kind.REFUSE_FIRST_BATCH], (KAFKA,)),
    **dict.fromkeys([Kind.STORE_IN_PART, Kind.CHANGE_NAKADI_TYPE], (NAKADI,)),
    **dict.fromkeys([Kind.PAUSE, Kind.REPACK], STREAMS),
}


class Moment(Enum):
    FLOWING = "once events flow again"
    BURST = "right after a large commit"
    RECOVERY = "while the stream recovers from the previous fault"
    BACKLOG = "while the stream is paused"
    BEFORE_SLOT_LOSS = "while the stream is paused, and just before its slot is dropped"


@dataclass(frozen=True)
class Fault:
    kind: Kind
    stream: str  # what the fault is timed by, and aimed at unless it hits all
    moment: Moment
    delay: float  # seconds of undisturbed flow beforehand
    burst: int  # events
    downtime: float  # in seconds; a broker's session times out after 4
    seed: int  # of its own choices, such as a table or an error code

    @property
    def loses_slot(self) -> bool:
        return self.kind in LOSES_SLOT or self.moment == Moment.BEFORE_SLOT_LOSS


def kinds_named(names: Collection[str]) -> set[Kind]:
    """Takes the names of groups, and of kinds as in `drop_slot`."""
    known = {name: set(group) for name, group in GROUPS.items()} | {
        kind.name.lower(): {kind} for kind in Kind
    }
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{unknown[0]!r} is none of {', '.join(known)}")
    return {kind for name in names for kind in known[name]}


def opening(kinds: Collection[Kind] = KINDS) -> list[tuple[Kind, str | None]]:
    """Every kind once, and each of a proxy's for every protocol. None leaves the stream to the dice."""
    cards: list[tuple[Kind, str | None]] = []
    for kind in (kind for kind in Kind if kind in kinds):
        if kind in GROUPS["wire"]:
            cards += [(kind, stream) for stream in _TARGETS.get(kind, OUTBOX_STREAMS)]
        elif kind == Kind.DROP_SLOT:
            cards += [(kind, None), (kind, CDC)]
        else:
            cards.append((kind, None))
    return cards


def schedule(seed: int, count: int, kinds: Collection[Kind] = KINDS) -> list[Fault]:
    """It begins with the `opening`, and a longer schedule of the same seed only adds to it."""
    return list(islice(_faults(random.Random(seed), kinds), count))


def _faults(dice: random.Random, kinds: Collection[Kind]) -> Iterator[Fault]:
    may_drop_slots = Kind.DROP_SLOT in kinds
    cards = opening(kinds)
    dice.shuffle(cards)
    # A catch-up would send again what an earlier fault has lost, so the slots go last.
    cards.sort(key=lambda card: card[0] in (*LOSES_SLOT, *REMOVES_ROWS))
    # Each of these waits until the brokers have got over the one before, so they stand well apart.
    slow = [(kind, None) for kind in OF_BROKERS if kind in kinds]
    cards = [card for card in cards if card not in slow]
    for turn, card in enumerate(slow):
        cards.insert(turn * len(cards) // 6, card)
    previous = None
    for kind, stream in cards:
        if kind in REMOVES_ROWS:
            moment = Moment.BEFORE_SLOT_LOSS if may_drop_slots else Moment.BACKLOG
        elif previous and previous.loses_slot and not stream:
            moment, stream = Moment.RECOVERY, previous.stream
        else:
            moment = dice.choice([Moment.FLOWING, Moment.BURST])
        previous = _fault(dice, kind, stream, moment)
        yield previous

    while True:
        deck = [kind for kind, share in SHARES.items() if kind in kinds for _ in range(share)]
        dice.shuffle(deck)
        half = len(deck) // 2
        deck.sort(key=lambda kind: kind in LOSES_SLOT)
        half = min(half, sum(kind not in LOSES_SLOT for kind in deck))
        # No slot is lost in one half of each round, for the same reason.
        yield from _stretch(dice, deck[:half], may_drop_slots=False)
        yield from _stretch(dice, deck[half:], may_drop_slots)


def _stretch(dice: random.Random, deck: list[Kind], may_drop_slots: bool) -> Iterator[Fault]:
    dice.shuffle(deck)
    slow = [kind for kind in deck if kind in (*OF_BROKERS, Kind.SMALL_DISK)]
    deck = [kind for kind in deck if kind not in slow]
    for turn, kind in enumerate(slow):  # well apart, as in the opening
        deck.insert((2 * turn + 1) * len(deck) // (2 * len(slow)), kind)
    previous = None
    for kind in deck:
        weights = {Moment.FLOWING: 5, Moment.BURST: 2, Moment.RECOVERY: 3}
        stream = previous.stream if previous and dice.random() < 0.2 else None
        if previous and previous.loses_slot:
            weights[Moment.RECOVERY], stream = 28, previous.stream
        if kind in GROUPS["administrator"] and kind != Kind.PAUSE:
            weights |= {Moment.BACKLOG: 4, Moment.BEFORE_SLOT_LOSS: 12 * may_drop_slots}
        previous = _fault(dice, kind, stream, dice.choices(list(weights), list(weights.values()))[0])
        yield previous


def _fault(dice: random.Random, kind: Kind, stream: str | None, moment: Moment) -> Fault:
    targets = _TARGETS.get(kind, STREAMS)
    return Fault(
        kind,
        stream if stream is not None and stream in targets else dice.choice(targets),
        moment,
        delay=dice.uniform(0, 0.2),
        burst=dice.randint(50, 400),
        downtime=dice.uniform(0.5, 6),
        seed=dice.getrandbits(32),
    )
