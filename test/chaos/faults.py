"""Waits for each fault's moment, and injects it."""

import os
import random
import signal
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psycopg

from chaos.administrator import Administrator
from chaos.destinations import Destination, Topic
from chaos.full_disk import outlast_the_disk
from chaos.load import Load, carries
from chaos.schedule import GROUPS, KAFKA, OF_BROKERS, Fault, Kind, Moment
from chaos.servers import PATIENCE, Servers
from chaos.watch import Status, Watch
from harness.database import Database
from harness.streams import call
from harness.waiting import wait_until


@dataclass(frozen=True)
class Strike:
    fault: Fault
    time: float
    ended: float
    # From the stream's status just before.
    in_flight: bool
    catching_up: bool
    refused: bool = False


class Injector:
    """What takes the brokers seconds goes on in the background, so the next faults overlap with it."""

    def __init__(
        self, servers: Servers, destinations: Mapping[str, Destination], watch: Watch, load: Load
    ) -> None:
        topic = destinations[KAFKA]
        assert isinstance(topic, Topic)
        self.servers = servers
        self.destinations = destinations
        self.topic = topic
        self.watch = watch
        self.load = load
        self.victims: set[int] = set()  # server processes that were killed on purpose
        self._administrator = Administrator(watch)
        self._background = ThreadPoolExecutor(1)
        self._broker_work: Future[None] | None = None

    def __enter__(self) -> "Injector":
        return self

    def __exit__(self, *_: object) -> None:
        self._background.shutdown()

    def inject(self, fault: Fault) -> Strike:
        if fault.kind in (*OF_BROKERS, Kind.SMALL_DISK):
            self.await_brokers()
        elif fault.kind == Kind.PROMOTE:
            self.servers.ensure_standby()
        with self.servers.connect() as db:
            if fault.moment != Moment.RECOVERY:
                self._await_flow(db, fault)
            if fault.moment in (Moment.BACKLOG, Moment.BEFORE_SLOT_LOSS):
                return self._strike_at_backlog(db, fault)
            # A change of settings can replace the relay between the look and the signal.
            return wait_until(lambda: self._try_to_strike(db, fault), PATIENCE)

    def await_brokers(self) -> None:
        """Until every replica is in sync, losing another broker could lose what Kafka has acknowledged."""
        admin = self.topic.kafka.admin()

        def in_sync() -> bool:
            topics = admin.list_topics(timeout=PATIENCE).topics.values()
            partitions = [partition for topic in topics for partition in topic.partitions.values()]
            return bool(partitions) and all(len(partition.isrs) == 3 for partition in partitions)

        with self.servers.connect() as db:
            if work := self._broker_work:
                self.watch.wait(db, KAFKA, lambda _: work.done())
                work.result()
            self.watch.wait(db, KAFKA, lambda _: in_sync())

    def _await_flow(self, db: Database, fault: Fault) -> None:
        self.servers.ensure_standby()
        before = db.status(fault.stream)["delivered"]
        self.watch.wait(
            db, fault.stream, lambda now: now["state"] == "streaming" and now["delivered"] != before
        )
        time.sleep(fault.delay)
        if fault.moment == Moment.BURST:
            families = [family for family in "gjtpu" if carries(fault.stream, family)]
            self._burst(db, self.load.burster.keys(random.Random(fault.seed).choice(families), fault.burst))

    def _burst(self, db: Database, keys: list[str]) -> None:
        while True:
            with suppress(psycopg.errors.DeadlockDetected):
                return self.load.burster.burst(db, keys)

    def _strike_at_backlog(self, db: Database, fault: Fault) -> Strike:
        self.watch.pause(db, fault.stream)
        time.sleep(0.2 + fault.delay)  # the writers make the backlog
        start = time.time()
        is_accepted = self._administrator.command(db, fault)
        if fault.moment == Moment.BEFORE_SLOT_LOSS:
            db.execute("CALL drop_slot(%s)", [fault.stream])
        self.watch.look(db)
        call(db, "resume_stream", fault.stream)
        return Strike(fault, start, time.time(), in_flight=True, catching_up=False, refused=not is_accepted)

    def _try_to_strike(self, db: Database, fault: Fault) -> Strike | None:
        status = self.watch.wait(db, fault.stream, _is_at_work)
        if fault.moment == Moment.RECOVERY and status["state"] == "catching_up":
            time.sleep(fault.delay / 10)
            status = self.watch.wait(db, fault.stream, _is_at_work)
        start, refused = time.time(), False
        if fault.kind in GROUPS["administrator"]:
            refused = not self._administrator.command(db, fault)
        else:
            try:
                self._strike(db, fault, status)
            except (ProcessLookupError, FileNotFoundError):
                return None
        return Strike(
            fault, start, time.time(), bool(status["lag"]), status["state"] == "catching_up", refused
        )

    def _strike(self, db: Database, fault: Fault, status: Status) -> None:
        primary, relay, sender = self.servers.primary, status["relay_pid"], status["sender_pid"]
        kafka, destination = self.topic.kafka, self.destinations[fault.stream]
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
            case Kind.DROP_SLOT:
                db.execute("CALL drop_slot(%s)", [fault.stream])
            case Kind.PROMOTE:
                self.servers.synchronize()
                self.servers.fail_over()
            case Kind.SMALL_DISK:
                outlast_the_disk(self.servers, self.watch, destination, fault)
            case Kind.KILL_BROKER:
                self._take_broker(fault, kafka.kill, kafka.start)
            case Kind.FREEZE_BROKER:
                self._take_broker(fault, kafka.freeze, kafka.thaw)
            case Kind.MOVE_LEADERS:
                self._broker_work = self._background.submit(kafka.move_leaders, self.topic.name)
            case Kind.ADD_PARTITIONS:
                self._broker_work = self._background.submit(self.topic.grow)
            case Kind.REFUSE_FIRST_BATCH:
                self._refuse_a_first_batch(db, fault, status)
            case _:
                has_struck = destination.disturb(fault.kind, random.Random(fault.seed))
                self.watch.wait(db, fault.stream, lambda _: has_struck())

    def _refuse_a_first_batch(self, db: Database, fault: Fault, status: Status) -> None:
        """A broker takes any sequence number from a producer that is new to a partition.

        So it stores the second batch in place of a refused first one, unless the producer holds it back. The
        writers rest meanwhile, or their requests would queue up behind the refusal, ahead of that batch.
        """
        with self.load.resting():
            self.watch.wait_for_delivery(db, KAFKA)
            if not self.topic.key_of_an_unused_partition():
                _end_process(status["sender_pid"], status["relay_pid"], signal.SIGKILL)
                self._burst(db, ["g0"])
                self.watch.wait_for_delivery(db, KAFKA)
            key = self.topic.key_of_an_unused_partition() or "g0"
            has_struck = self.topic.disturb(fault.kind, random.Random(fault.seed))
            self._burst(db, [key])
            self.watch.wait(db, KAFKA, lambda _: has_struck())
            self._burst(db, [key])
            self.watch.wait_for_delivery(db, KAFKA)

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
        broker = 1 + fault.seed % 3

        def bring_back() -> None:
            time.sleep(fault.downtime)
            give(broker)

        take(broker)
        self._broker_work = self._background.submit(bring_back)


def _is_at_work(status: Status) -> bool:
    return bool(status["relay_pid"] and status["sender_pid"] and status["state"] != "starting")


def _end_process(pid: int, parent: int, number: signal.Signals) -> None:
    """Checks the parent first, in case the id has passed to a stranger."""
    stat = Path(f"/proc/{pid}/stat")
    if int(stat.read_text().rpartition(")")[2].split()[1]) != parent:
        raise ProcessLookupError(pid)
    os.kill(pid, number)
    wait_until(lambda: not stat.exists(), PATIENCE)
