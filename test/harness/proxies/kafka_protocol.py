"""The little of Kafka's wire protocol that the proxy reads and writes. Frames come without their length."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass

PRODUCE, METADATA, API_VERSIONS = 0, 3, 18
# The last version of both Produce and Metadata with fixed-width fields. Later Produce answers can also name
# a leader's address, which would lead a client past the proxy.
_LAST_VERSION = 8


@dataclass(frozen=True)
class Header:
    key: int
    version: int
    correlation: int


@dataclass(frozen=True)
class RecordBatch:
    topic: str
    partition: int
    producer_id: int
    epoch: int
    sequence: int
    records: int


@dataclass(frozen=True)
class Produce:
    acks: int
    batches: list[RecordBatch]  # librdkafka sends one in each request


class _Cursor:
    def __init__(self, frame: bytes, position: int) -> None:
        self._frame = frame
        self.position = position

    def integer(self, size: int) -> int:
        self.position += size
        return int.from_bytes(self._frame[self.position - size : self.position], "big", signed=True)

    def varint(self) -> int:
        byte = self.integer(1)
        return byte if byte >= 0 else (byte & 0x7F) | self.varint() << 7

    def string(self) -> str:
        size = max(self.integer(2), 0)
        self.position += size
        return self._frame[self.position - size : self.position].decode()


def read_header(request: bytes) -> Header:
    return Header(*struct.unpack_from(">hhi", request))


def read_produce(request: bytes) -> Produce:
    cursor = _Cursor(request, 8)
    cursor.string()  # client id
    cursor.string()  # transactional id
    acks = cursor.integer(2)
    cursor.integer(4)  # timeout
    batches = []
    for _ in range(cursor.integer(4)):
        topic = cursor.string()
        for _ in range(cursor.integer(4)):
            partition, size = cursor.integer(4), cursor.integer(4)
            producer = struct.unpack_from(">qhii", request, cursor.position + 43)
            batches.append(RecordBatch(topic, partition, *producer))
            cursor.position += size
    return Produce(acks, batches)


def produce_error(header: Header, produce: Produce, error: int) -> bytes:
    """The answer that gives each batch this error code, and no offset."""
    answer = struct.pack(">ii", header.correlation, len(produce.batches))
    for batch in produce.batches:
        answer += struct.pack(">h", len(batch.topic)) + batch.topic.encode()
        answer += struct.pack(">iihqq", 1, batch.partition, error, -1, -1)
        if header.version >= 5:
            answer += struct.pack(">q", -1)  # log start offset
        if header.version >= 8:
            answer += struct.pack(">ih", 0, -1)  # no errors of single records, and no message
    return answer + struct.pack(">i", 0)  # throttle time


def limit_versions(header: Header, answer: bytes) -> bytes:
    """An ApiVersions answer that offers only those versions of Produce and Metadata which are known here."""
    cursor = _Cursor(answer, 4)
    if cursor.integer(2) != 0:
        return answer
    changed = bytearray(answer)
    flexible = header.version >= 3
    for _ in range(cursor.varint() - 1 if flexible else cursor.integer(4)):
        key, _, last = cursor.integer(2), cursor.integer(2), cursor.integer(2)
        if key in (PRODUCE, METADATA):
            struct.pack_into(">h", changed, cursor.position - 2, min(last, _LAST_VERSION))
        if flexible:
            assert cursor.varint() == 0, "tagged fields"
    return bytes(changed)


def replace_ports(header: Header, answer: bytes, ports: Mapping[int, int]) -> bytes:
    """A Metadata answer in which the brokers have other ports."""
    changed = bytearray(answer)
    cursor = _Cursor(answer, 8 if header.version >= 3 else 4)
    for _ in range(cursor.integer(4)):
        cursor.integer(4)  # node id
        cursor.string()  # host
        port = cursor.integer(4)
        struct.pack_into(">i", changed, cursor.position - 4, ports[port])
        if header.version >= 1:
            cursor.string()  # rack
    return bytes(changed)
