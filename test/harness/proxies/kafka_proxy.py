"""A loopback proxy in front of each broker of a real Kafka cluster, which makes it answer oddly.

    with KafkaProxy(kafka) as proxy:
        proxy.inject(Refuse(KafkaError.NOT_ENOUGH_REPLICAS, after=0.15))
        ...  # a producer with {"bootstrap.servers": proxy.bootstrap}

It rewrites the addresses in Metadata, so that a producer reaches every broker through it. It is for plaintext
producers: read topics from the cluster itself.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from harness.kafka import Kafka
from harness.proxies import kafka_protocol as protocol
from harness.proxies.kafka_protocol import Produce


@dataclass(frozen=True)
class Refuse:
    """Answer with this error code, `after` so many seconds. The broker never sees the request."""

    error: int
    after: float = 0


@dataclass(frozen=True)
class FailAfterStoring:
    """The broker gets the request, and its answer is replaced by this error code."""

    error: int


@dataclass(frozen=True)
class DelayReply:
    """Hold the answer until the connection's next one has passed it, or for `seconds` if none comes."""

    seconds: float = 0.5


@dataclass(frozen=True)
class DropReply:
    """Once the broker has answered, close the connection instead of passing the answer on."""


@dataclass(frozen=True)
class BlackHole:
    """Swallow this request and all that follows on its connection, which is closed after `seconds`."""

    seconds: float = 2


@dataclass(frozen=True)
class HalfClose:
    """Send the client an end of file, but go on forwarding this request and those behind it."""


Fault = Refuse | FailAfterStoring | DelayReply | DropReply | BlackHole | HalfClose


class KafkaProxy:
    """Each Produce request meets the next fault given to `inject`, or else the one that `rule` returns."""

    def __init__(self, kafka: Kafka, round_trip: float = 0) -> None:
        self.round_trip = round_trip  # seconds added to every answer
        self.rule: Callable[[Produce], Fault | None] | None = None  # called in the proxy's thread
        self.produces = 0
        self.metadata_answers = 0
        self.applied: list[Fault] = []
        self.ports: dict[int, int] = {}  # from a broker's port to its proxy's
        self._brokers = [int(address.rpartition(":")[2]) for address in kafka.bootstrap.split(",")]
        self._faults: deque[Fault | None] = deque()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._servers: list[asyncio.Server] = []
        self._connections: set[_Connection] = set()

    def __enter__(self) -> KafkaProxy:
        self._thread.start()
        for broker in self._brokers:
            asyncio.run_coroutine_threadsafe(self._listen(broker), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def bootstrap(self) -> str:
        return ",".join(f"127.0.0.1:{port}" for port in self.ports.values())

    def inject(self, *faults: Fault | None) -> None:
        """One for each of the next Produce requests, to whichever broker. None lets a request pass."""
        self._faults.extend(faults)

    @property
    def pending(self) -> int:
        """How many injected faults still wait for a request."""
        return len(self._faults)

    def heal(self) -> None:
        """Forget the rule, and the faults that still wait."""
        self.rule = None
        self._loop.call_soon_threadsafe(self._faults.clear)

    def disconnect(self) -> None:
        """Close every connection. An idempotent producer reconnects, and keeps its id."""
        self._loop.call_soon_threadsafe(self._close_connections)

    def fault_for(self, request: Produce) -> Fault | None:
        self.produces += 1
        rule = self.rule
        fault = self._faults.popleft() if self._faults else rule(request) if rule else None
        if fault:
            self.applied.append(fault)
        return fault

    async def _listen(self, broker: int) -> None:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            connection = _Connection(self, reader, writer)
            self._connections.add(connection)
            await connection.run(broker)
            self._connections.remove(connection)

        server = await asyncio.start_server(serve, "127.0.0.1", 0, limit=1 << 23)
        self._servers.append(server)
        self.ports[broker] = server.sockets[0].getsockname()[1]

    def _close_connections(self) -> None:
        for connection in self._connections:
            connection.closed.set()

    async def _shut_down(self) -> None:
        for server in self._servers:
            server.close()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            self._close_connections()
            await asyncio.wait(others, timeout=0.1)


@dataclass
class _Exchange:
    """A request that the client awaits an answer to."""

    request: protocol.Header
    produce: Produce | None
    fault: Fault | None
    answer: asyncio.Future[tuple[float, bytes]]  # when to pass it on, and what


class _Connection:
    """Answers keep the order of their requests, as a broker's do, unless a fault says otherwise."""

    def __init__(self, proxy: KafkaProxy, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.closed = asyncio.Event()
        self._proxy = proxy
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._forwarded: deque[_Exchange] = deque()
        self._owed: asyncio.Queue[_Exchange] = asyncio.Queue()
        self._held: list[bytes] = []
        self._mute = False

    async def run(self, port: int) -> None:
        with suppress(OSError):
            answers, requests = await asyncio.open_connection("127.0.0.1", port)
            jobs = (self._forward(requests), self._collect(answers), self._answer(), self.closed.wait())
            tasks = [asyncio.ensure_future(job) for job in jobs]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            requests.close()
            for ending in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(ending, Exception) and not isinstance(ending, OSError | EOFError):
                    raise ending
        self._mute = True
        self._writer.close()

    async def _forward(self, broker: asyncio.StreamWriter) -> None:
        while True:
            frame = await _read_frame(self._reader)
            header = protocol.read_header(frame)
            produce = protocol.read_produce(frame) if header.key == protocol.PRODUCE else None
            fault = self._proxy.fault_for(produce) if produce else None
            if isinstance(fault, BlackHole):
                self._mute = True
                self._loop.call_later(fault.seconds, self.closed.set)
                while await self._reader.read(1 << 16):
                    pass
                return
            if isinstance(fault, HalfClose):
                self._mute = True
                self._writer.write_eof()

            exchange = _Exchange(header, produce, fault, self._loop.create_future())
            self._owed.put_nowait(exchange)
            if produce and isinstance(fault, Refuse):
                due = self._loop.time() + self._proxy.round_trip + fault.after
                exchange.answer.set_result((due, protocol.produce_error(header, produce, fault.error)))
            else:
                self._forwarded.append(exchange)
                _write_frame(broker, frame)
                await broker.drain()

    async def _collect(self, broker: asyncio.StreamReader) -> None:
        while True:
            frame = await _read_frame(broker)
            exchange = self._forwarded.popleft()
            if exchange.request.key == protocol.API_VERSIONS:
                frame = protocol.limit_versions(exchange.request, frame)
            elif exchange.request.key == protocol.METADATA:
                frame = protocol.replace_ports(exchange.request, frame, self._proxy.ports)
                self._proxy.metadata_answers += 1
            elif exchange.produce and isinstance(exchange.fault, FailAfterStoring):
                frame = protocol.produce_error(exchange.request, exchange.produce, exchange.fault.error)
            exchange.answer.set_result((self._loop.time() + self._proxy.round_trip, frame))

    async def _answer(self) -> None:
        while True:
            exchange = await self._owed.get()
            due, frame = await exchange.answer
            await asyncio.sleep(due - self._loop.time())
            if isinstance(exchange.fault, DropReply):
                return
            self._held.insert(0, frame)
            if isinstance(exchange.fault, DelayReply):
                self._loop.call_later(exchange.fault.seconds, self._release)
            else:
                self._release()

    def _release(self) -> None:
        if not self._mute:
            for frame in self._held:
                _write_frame(self._writer, frame)
        self._held.clear()


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4), "big"))


def _write_frame(writer: asyncio.StreamWriter, frame: bytes) -> None:
    writer.write(len(frame).to_bytes(4, "big") + frame)
