"""Waits for each fault's moment, and injects it."""

import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg

from chaos.load import Writer
from chaos.schedule import Fault, Kind, Moment
from chaos.servers import PATIENCE, STREAM, Servers
from harness.database import Database
from harness.kafka import Kafka
from harness.waiting import wait_until

Status = dict[str, Any]


@dataclass(frozen=True)
class Strike:
    kind: Kind
    time: float
    # From the stream's status just before.
    in_flight: bool
    catching_up: bool


class Injector:
    """A broker comes back in the background, so the next faults overlap with its absence."""

    def __init__(self, servers: Servers, kafka: Kafka, topic: str, burster: Writer) -> None:
        self.servers = servers
        self.kafka = kafka
        self.topic = topic
        self.burster = burster
        self.victims: set[int] = set()  # server processes that were killed on purpose
        self._background = ThreadPoolExecutor(1)
        self._broker_return: Future[None] | None = None

    def __enter__(self) -> "Injector":
        return self

    def __exit__(self, *_: object) -> None:
        self._background.shutdown()

    def inject(self, fault: Fault) -> Strike:
        if fault.kind in (Kind.KILL_BROKER, Kind.FREEZE_BROKER):
            self.await_brokers()
        elif fault.kind == Kind.PROMOTE:
            self.servers.synchronize()
        with self.servers.connect() as db:
            if fault.moment != Moment.RECOVERY:
                self._await_flow(db, fault)
            # A change of settings can replace the relay between the look and the signal.
            return wait_until(lambda: self._try_to_strike(db, fault), PATIENCE)

    def await_brokers(self) -> None:
        """Until every replica is in sync, losing another broker could lose what Kafka has acknowledged."""
        if self._broker_return:
            self._broker_return.result()
        admin = self.kafka.admin()

        def in_sync() -> bool:
            partitions = admin.list_topics(self.topic, PATIENCE).topics[self.topic].partitions.values()
            return bool(partitions) and all(len(partition.isrs) == 3 for partition in partitions)

        wait_until(in_sync, PATIENCE)

    def _await_flow(self, db: Database, fault: Fault) -> None:
        self.servers.ensure_standby()
        before = db.status(STREAM)["delivered"]
        _await_status(db, lambda status: status["state"] == "streaming" and status["delivered"] != before)
        time.sleep(fault.delay)
        if fault.moment == Moment.BURST:
            with suppress(psycopg.errors.DeadlockDetected):
                self.burster.burst(db, fault.burst)

    def _try_to_strike(self, db: Database, fault: Fault) -> Strike | None:
        status = _await_status(db, _is_at_work)
        if fault.moment == Moment.RECOVERY and status["state"] == "catching_up":
            time.sleep(fault.delay / 10)
            status = _await_status(db, _is_at_work)
        strike = Strike(fault.kind, time.time(), bool(status["lag"]), status["state"] == "catching_up")
        try:
            self._strike(db, fault, status)
        except (ProcessLookupError, FileNotFoundError):
            return None
        return strike

    def _strike(self, db: Database, fault: Fault, status: Status) -> None:
        primary, relay, sender = self.servers.primary, status["relay_pid"], status["sender_pid"]
        match fault.kind:
            case Kind.KILL_SENDER:
                _end_process(sender, relay, signal.SIGKILL)
            case Kind.SEGFAULT_SENDER:
                _end_process(sender, relay, signal.SIGSEGV)
            case Kind.TERMINATE_RELAY:
                _end_process(relay, primary.pid, signal.SIGTERM)
            case Kind.KILL_RELAY:
                self._crash(relay)
            case Kind.CRASH_SERVER:
                self._crash(db.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"))
            case Kind.RESTART_FAST:
                primary.restart("fast")
            case Kind.RESTART_IMMEDIATE:
                primary.restart("immediate")
            case Kind.KILL_BROKER:
                self._take_broker(fault, self.kafka.kill, self.kafka.start)
            case Kind.FREEZE_BROKER:
                self._take_broker(fault, self.kafka.freeze, self.kafka.thaw)
            case Kind.DROP_SLOT:
                db.execute("CALL drop_slot()")
            case Kind.PROMOTE:
                self.servers.fail_over()

    def _crash(self, victim: int) -> None:
        primary = self.servers.primary
        start = len(primary.log())
        self.victims.add(victim)
        _end_process(victim, primary.pid, signal.SIGKILL)
        # The postmaster logs a crash before it takes another connection.
        with suppress(psycopg.OperationalError), self.servers.connect() as probe:
            probe.execute("SELECT")
        if f"(PID {victim}) was terminated" not in primary.log(start):
            raise ProcessLookupError(victim)  # it was leaving anyway
        primary.wait_for_log("database system is ready to accept connections", start, PATIENCE)

    def _take_broker(self, fault: Fault, take: Callable[[int], None], give: Callable[[int], None]) -> None:
        def bring_back() -> None:
            time.sleep(fault.downtime)
            give(fault.broker)

        take(fault.broker)
        self._broker_return = self._background.submit(bring_back)


def _is_at_work(status: Status) -> bool:
    return bool(status["relay_pid"] and status["sender_pid"] and status["state"] != "starting")


def _await_status(db: Database, condition: Callable[[Status], bool]) -> Status:
    """Looks more often than `wait_until`, which would miss most catch-ups."""
    deadline = time.monotonic() + PATIENCE
    while not condition(status := db.status(STREAM)):
        if status["state"] == "stopped" or time.monotonic() > deadline:
            raise AssertionError(f"the stream did not recover: {status}")
        time.sleep(0.015)
    return status


def _end_process(pid: int, parent: int, number: signal.Signals) -> None:
    """Checks the parent first, in case the id has passed to a stranger."""
    stat = Path(f"/proc/{pid}/stat")
    if int(stat.read_text().rpartition(")")[2].split()[1]) != parent:
        raise ProcessLookupError(pid)
    os.kill(pid, number)
    wait_until(lambda: not stat.exists(), PATIENCE)
