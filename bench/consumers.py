"""A stream and pgoutput's client, each writing the outbox's events to a file, for measures beside them."""

import itertools
import signal
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from bench.backlog import pause
from bench.workload import EVENT_TYPE
from harness.database import Database
from harness.machine import program
from harness.streams import call
from harness.waiting import wait_until

_numbers = itertools.count()


class Consumer(ABC):
    """Has a new slot, and is running, for as long as its `with` block lasts."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.name = f"consumer_{next(_numbers)}"
        self.path = db.cluster.folder / self.name

    def __enter__(self) -> "Consumer":
        self.create()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.drop()
        wait_until(lambda: not self.db.value("SELECT count(*) FROM pg_replication_slots"))

    def has_received(self, text: str) -> bool:
        return self.path.exists() and text.encode() in self.path.read_bytes()

    def processes(self) -> list[int]:
        """What the server runs for it."""
        return self.db.column("SELECT active_pid FROM pg_replication_slots WHERE active")

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def drop(self) -> None: ...


class Stream(Consumer):
    def create(self) -> None:
        call(self.db, "create_sink", self.name, "file", {"path": str(self.path)})
        call(self.db, "create_stream", self.name, self.name, [EVENT_TYPE], start="latest")
        self.db.wait_for_delivery(self.name)

    def start(self) -> None:
        call(self.db, "resume_stream", self.name)

    def stop(self) -> None:
        pause(self.db, self.name)

    def drop(self) -> None:
        call(self.db, "drop_stream", self.name, force=True)

    def processes(self) -> list[int]:
        workers = self.db.column("SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'pg_outbox %'")
        return workers + self.db.column("SELECT sender_pid FROM outbox.status WHERE sender_pid IS NOT NULL")


class Pgoutput(Consumer):
    def create(self) -> None:
        self.db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [self.name])
        self.start()
        wait_until(self.processes)

    def start(self) -> None:
        options = ["--option=proto_version=1", "--option=publication_names=orders"]
        target = [f"--dbname={self.db.dsn}", f"--slot={self.name}", f"--file={self.path}"]
        command: list[Path | str] = [program("pg_recvlogical"), "--start", "--no-loop", *options, *target]
        self.client = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def stop(self) -> None:
        self.client.send_signal(signal.SIGINT)
        self.client.wait()
        wait_until(lambda: not self.processes())

    def drop(self) -> None:
        self.db.execute("SELECT pg_drop_replication_slot(%s)", [self.name])


CONSUMERS: dict[str, type[Consumer]] = {"pg_outbox": Stream, "pgoutput": Pgoutput}
