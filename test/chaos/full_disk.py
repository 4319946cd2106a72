"""An outage that lasts until the server has written more WAL than its disk can hold."""

import time
from contextlib import suppress

import psycopg

from chaos.destinations import Destination
from chaos.disk import MB
from chaos.schedule import STREAMS, Fault
from chaos.servers import MAX_RETAINED_WAL, PATIENCE, Servers
from chaos.watch import Status, Watch
from harness.database import Database
from harness.streams import call
from harness.waiting import wait_until

SEGMENT = 16 * MB
SMALL = 144 * MB
# How long the stream may take to give up its slot. A real disk would fill far more slowly than this one.
GRACE = 30


def outlast_the_disk(servers: Servers, watch: Watch, destination: Destination, fault: Fault) -> None:
    """A server whose disk fills up panics, which counts as an unprovoked restart."""
    disk, stream = servers.disks[servers.primary], fault.stream
    is_paused = fault.seed % 2 == 0  # or else its sink is down
    with servers.connect() as db:
        watch.finish_chores(db)
        watch.wait_for_delivery(db, stream)
        _write_segment(db)
        watch.wait(db, stream, lambda status: (status["retained_wal_bytes"] or 0) < SEGMENT // 2)
        size = max(SMALL, disk.used + 2 * SEGMENT)
        disk.resize(size)
        if is_paused:
            watch.pause(db, stream)
        else:
            destination.set_outage(True)
            # The limit counts from the first event that is held up, so that must come first.
            watch.wait(db, stream, lambda status: status["state"] == "retrying")
        try:
            _write_past(db, watch, stream, size)
        except psycopg.OperationalError:
            if disk.used < size - SEGMENT:
                raise
        if disk.used > size:
            raise AssertionError(f"the WAL has grown to {disk.used // MB} MB, on a disk of {size // MB} MB")
    disk.resize()
    destination.set_outage(False)
    wait_until(lambda: _is_up(servers), PATIENCE)
    if is_paused:
        with servers.connect() as db:
            call(db, "resume_stream", stream)


def _write_segment(db: Database) -> None:
    db.execute("SELECT pg_switch_wal()")
    db.execute("CHECKPOINT")


def _write_past(db: Database, watch: Watch, stream: str, size: int) -> None:
    """At a pace that the streams with a working sink keep up with."""
    patient_until: float | None = None

    def holds_little(status: Status) -> bool:
        nonlocal patient_until
        if (status["retained_wal_bytes"] or 0) < MAX_RETAINED_WAL + SEGMENT:
            if status["stream"] == stream:
                patient_until = None
            return True
        if status["stream"] != stream:
            return False
        patient_until = patient_until or time.monotonic() + GRACE
        return time.monotonic() > patient_until

    for _ in range(size // SEGMENT + 1):
        _write_segment(db)
        for name in STREAMS:
            watch.wait(db, name, holds_little)


def _is_up(servers: Servers) -> bool:
    """Recovery needs room too, so a server that has panicked may have given up."""
    if not servers.primary.running:
        servers.primary.start()
    with suppress(psycopg.OperationalError), servers.connect() as db:
        return bool(db.value("SELECT true"))
    return False
