"""Where the checks of scale send their events, and how they count what arrived."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import http_drain, kafka_drain


@dataclass(frozen=True)
class Destination:
    kind: str
    options: dict[str, object]
    new_topic: Callable[[], str]
    tally: Callable[[str], tuple[int, int]]  # a topic's events, and their distinct order ids


@contextmanager
def kafka(_: Path) -> Iterator[Destination]:
    with kafka_drain.broker() as broker:

        def tally(topic: str) -> tuple[int, int]:
            count = broker.count(topic)
            seen = bytearray(count + 1)
            for record in broker.scan(topic, 60 + count / 1000):
                seen[min(record.json()["order_id"], count)] = 1
            broker.delete_topic(topic)
            return count, seen.count(1)

        options: dict[str, object] = {"bootstrap.servers": broker.bootstrap}
        yield Destination("kafka", options, lambda: broker.create_topic(partitions=4), tally)


@contextmanager
def nakadi(receiver: Path) -> Iterator[Destination]:
    """The benchmark's receiver, which accepts every event type."""
    with http_drain.receiver(receiver) as address:
        options: dict[str, object] = {"url": f"http://{address}"}
        yield Destination("nakadi", options, lambda: "{event_type}", lambda _: http_drain.take_tally(address))


DESTINATIONS = {"nakadi": nakadi, "kafka": kafka}
