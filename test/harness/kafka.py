"""A real Kafka cluster on loopback, run by scripts/kafka."""

from __future__ import annotations

import atexit
import json
import logging
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ElectionType,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    PartitionMetadata,
    ResourceType,
)
from confluent_kafka.cimpl import NewPartitions, NewTopic

from harness.machine import ROOT, free_port, run
from harness.waiting import wait_until

_SCRIPT = ROOT / "scripts" / "kafka"

# Brokers go away on purpose here, which the clients would report on stderr.
_CLIENT_LOG = logging.getLogger("kafka")
_CLIENT_LOG.addHandler(logging.NullHandler())


def why_unavailable() -> str | None:
    """Download Kafka if it is not cached. Return the reason if it cannot be had."""
    try:
        run(_SCRIPT, "fetch")
    except RuntimeError as error:
        return str(error)
    return None


@dataclass(frozen=True)
class Record:
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: dict[str, bytes | None]

    @staticmethod
    def of(message: Any) -> Record:
        headers = dict(message.headers() or [])
        return Record(
            message.partition(),
            message.offset(),
            message.timestamp()[1],
            message.key(),
            message.value(),
            headers,
        )

    def json(self) -> Any:
        return json.loads(self.value or b"null")


class Kafka:
    """Created stopped; `with Kafka() as kafka` starts it, and destroys it afterwards.

    `listeners` names further listeners, such as SSL or SASL_SSL, which `address` then locates.
    `scram` holds credentials like "SCRAM-SHA-256=[name=alice,password=secret]".
    Nodes are numbered from 1; the methods that take nodes act on all if none is given.
    """

    def __init__(
        self,
        nodes: int = 1,
        *,
        listeners: Sequence[str] = (),
        properties: Mapping[str, object] | None = None,
        scram: Sequence[str] = (),
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="pg_outbox-kafka-"))
        atexit.register(self.destroy)
        self._ports = [{name: free_port() for name in ("PLAINTEXT", *listeners)} for _ in range(nodes)]
        options = []
        for ports in self._ports:
            further = "".join(f",{name}:{ports[name]}" for name in listeners)
            options += ["--node", f"{ports['PLAINTEXT']}:{free_port()}{further}"]
        for name, value in (properties or {}).items():
            options += ["--property", f"{name}={value}"]
        for credential in scram:
            options += ["--add-scram", credential]
        self._script("init", *options)

    def __enter__(self) -> Kafka:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def _script(self, action: str, *arguments: object) -> None:
        run(_SCRIPT, action, self.folder, *arguments)

    def address(self, listener: str) -> str:
        return ",".join(f"127.0.0.1:{ports[listener]}" for ports in self._ports)

    @property
    def bootstrap(self) -> str:
        return self.address("PLAINTEXT")

    def start(self, *nodes: int) -> None:
        self._script("start", *nodes)

    def stop(self, *nodes: int) -> None:
        self._script("stop", *nodes)

    def kill(self, *nodes: int) -> None:
        self._script("kill", *nodes)

    def freeze(self, *nodes: int) -> None:
        self._script("freeze", *nodes)

    def thaw(self, *nodes: int) -> None:
        self._script("thaw", *nodes)

    def destroy(self) -> None:
        atexit.unregister(self.destroy)
        if any(self.folder.glob("*/pid")):
            self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def admin(self) -> AdminClient:
        return AdminClient(self._client_settings())

    def _client_settings(self) -> dict[str, Any]:
        return {"bootstrap.servers": self.bootstrap, "logger": _CLIENT_LOG, "reconnect.backoff.max.ms": 500}

    def _consumer(self, changes: Mapping[str, Any] | None = None) -> closing[Consumer]:
        settings = {
            "group.id": "unused",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 20,
            "fetch.queue.backoff.ms": 10,
        }
        return closing(Consumer(self._client_settings() | settings | dict(changes or {})))

    def create_topic(
        self, name: str | None = None, partitions: int = 1, config: Mapping[str, object] | None = None
    ) -> str:
        """Create a topic, by default with a new name, and return its name once it has leaders."""
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        self.create_topics([name], partitions, config)
        return name

    def create_topics(
        self, names: Collection[str], partitions: int = 1, config: Mapping[str, object] | None = None
    ) -> None:
        settings = {key: str(value) for key, value in (config or {}).items()}
        admin = self.admin()
        for creation in admin.create_topics(
            [NewTopic(n, partitions, config=settings) for n in names]
        ).values():
            creation.result(60)
        with self._consumer() as consumer:
            for name in names:
                _wait_for_ends(consumer, name, 30)

    def partitions(self, topic: str) -> dict[int, PartitionMetadata]:
        """Each has its `leader`, `replicas` and `isrs`."""
        admin = self.admin()
        return dict(admin.list_topics(topic, timeout=30).topics[topic].partitions)

    def add_partitions(self, topic: str, total: int) -> None:
        """Grow the topic to `total` partitions, and wait for their leaders. Keys then hash to other ones."""
        admin = self.admin()
        admin.create_partitions([NewPartitions(topic, total)])[topic].result(60)
        with self._consumer() as consumer:
            wait_until(lambda: len(_wait_for_ends(consumer, topic, 30)) == total)

    def move_leaders(self, topic: str) -> None:
        """Hand each partition to its next replica, with no broker going down. All must be in sync."""
        orders = {}
        for number, partition in self.partitions(topic).items():
            after = partition.replicas.index(partition.leader) + 1
            orders[number] = partition.replicas[after:] + partition.replicas[:after]
        plan = self.folder / "reassignment.json"
        moves = [{"topic": topic, "partition": n, "replicas": order} for n, order in orders.items()]
        plan.write_text(json.dumps({"version": 1, "partitions": moves}))
        tool = (_SCRIPT, "tool", "reassign.ReassignPartitionsCommand", "--bootstrap-server", self.bootstrap)
        run(*tool, "--reassignment-json-file", plan, "--execute")
        admin = self.admin()

        def elected() -> bool:
            admin.elect_leaders(ElectionType.PREFERRED, [TopicPartition(topic, n) for n in orders]).result(60)
            partitions = self.partitions(topic)
            return all(partitions[n].leader == order[0] for n, order in orders.items())

        wait_until(elected, 60)

    def remembers_producers(self, topic: str, partition: int) -> bool:
        """Whether the leader has the sequence numbers of any idempotent producer."""
        tool = (_SCRIPT, "tool", "TransactionsCommand", "--bootstrap-server", self.bootstrap)
        table = run(*tool, "describe-producers", "--topic", topic, "--partition", partition)
        return len(table.splitlines()) > 1

    def configure_topic(self, topic: str, config: Mapping[str, object]) -> None:
        entries = [
            ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
            for name, value in config.items()
        ]
        resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries)
        admin = self.admin()
        admin.incremental_alter_configs([resource])[resource].result(60)

    def delete_topic(self, name: str) -> None:
        admin = self.admin()
        admin.delete_topics([name])[name].result(60)

    def count(self, topic: str, timeout: float = 30) -> int:
        """How many records the topic has been sent, without reading them."""
        with self.counter(topic, timeout) as count:
            return count()

    @contextmanager
    def counter(self, topic: str, timeout: float = 30) -> Iterator[Callable[[], int]]:
        """For calling `count` again and again over one connection."""
        with self._consumer() as consumer:
            yield lambda: sum(_wait_for_ends(consumer, topic, timeout).values())

    @contextmanager
    def following(self, topic: str, timeout: float = 30) -> Iterator[Iterator[Message]]:
        """The topic's messages, each as soon as it is there, until the timeout."""
        with self._consumer({"enable.partition.eof": False, "fetch.wait.max.ms": 500}) as consumer:
            _assign(consumer, topic, timeout)
            yield (message for message in _messages(consumer, timeout) if not message.error())

    def batches(self, topic: str, count: int, timeout: float = 30) -> Iterator[list[Message]]:
        """The topic's first `count` messages, at the least cost for each."""
        deadline = time.monotonic() + timeout
        with self._consumer({"enable.partition.eof": False}) as consumer:
            _assign(consumer, topic, timeout)
            while count > 0:
                assert time.monotonic() < deadline, f"{topic} lacks {count} records after {timeout} s"
                batch = [
                    message for message in consumer.consume(min(count, 10_000), 1) if not message.error()
                ]
                count -= len(batch)
                yield batch

    def consume(self, topic: str, count: int, timeout: float = 30) -> list[Record]:
        """Wait for the topic's first `count` records. They are in order within each partition."""
        records: list[Record] = []
        with self._consumer() as consumer:
            _assign(consumer, topic, timeout)
            for message in _messages(consumer, timeout):
                if not message.error():
                    records.append(Record.of(message))
                if len(records) >= count:
                    return records
        raise AssertionError(f"{topic} has {len(records)} of {count} records after {timeout} s")

    def read_all(self, topic: str, timeout: float = 30) -> list[Record]:
        """Every record that the topic holds now."""
        return list(self.scan(topic, timeout))

    def scan(self, topic: str, timeout: float = 30) -> Iterator[Record]:
        """Like `read_all`, for topics too large to keep in memory."""
        with self._consumer() as consumer:
            unfinished = _assign(consumer, topic, timeout)
            for message in _messages(consumer, timeout):
                if not (error := message.error()):
                    yield Record.of(message)
                elif error.code() == KafkaError._PARTITION_EOF:
                    unfinished -= {message.partition()}
                    if not unfinished:
                        return
        raise AssertionError(f"partitions {unfinished} of {topic} did not end within {timeout} s")


def _wait_for_ends(consumer: Consumer, topic: str, timeout: float) -> dict[int, int]:
    def end_offsets() -> dict[int, int] | None:
        try:
            partitions = consumer.list_topics(topic, timeout=5).topics[topic].partitions
            return {
                n: consumer.get_watermark_offsets(TopicPartition(topic, n), timeout=5)[1] for n in partitions
            }
        except KafkaException:
            return None

    return wait_until(end_offsets, timeout, lambda: f"topic {topic} is missing, or has no leader")


def _assign(consumer: Consumer, topic: str, timeout: float) -> set[int]:
    partitions = set(_wait_for_ends(consumer, topic, timeout))
    consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in partitions])
    return partitions


def _messages(consumer: Consumer, timeout: float) -> Iterator[Message]:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if (message := consumer.poll(0.1)) is not None:
            yield message
