"""What outbox.status and diagnose() say of a stream stays true through pauses and restarts."""

import json
import subprocess
from datetime import timedelta

import pytest

from harness import machine
from harness.cluster import Cluster
from harness.monitor import client_environment
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until
from harness.web import Reply


@pytest.fixture(scope="module")
def cluster():
    with Cluster({"max_slot_wal_keep_size": "1GB"}) as own:
        yield own


def now(db):
    return db.value("SELECT clock_timestamp()")


def waits_since(db, stream):
    return db.value("SELECT clock_timestamp() - lag FROM outbox.status WHERE stream = %s", [stream])


def problems(db):
    return db.rows("SELECT severity, problem FROM outbox.diagnose()")


# What gives each stream its first event.
WRITES = {
    "plain": "SELECT outbox.emit('plain', '1')",
    "savepoint": "BEGIN; SAVEPOINT s; SELECT outbox.emit('savepoint', '1'); RELEASE s; COMMIT",
    "prepared": "COMMIT PREPARED 'early'",
    "deleted": "DELETE FROM deleted",
    "truncated": "TRUNCATE truncated",
    "parted": "CREATE TABLE part PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (1)",
}


def test_the_lag_of_a_paused_stream_is_the_age_of_its_oldest_event(cluster, db, folder):
    db.execute("CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id)")
    for name in ("deleted", "truncated"):
        db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1)")
    for name in ("deleted", "truncated", "parted"):
        call(db, "register_cdc", name, name, operations=["insert", "update", "delete", "truncate"])
    for name in ("plain", "savepoint", "prepared", "idle"):
        call(db, "create_event_type", name)
        call(db, "emit", name, "0")
    streams = {name: FileStream(db, folder, [name], name).start() for name in [*WRITES, "idle"]}
    db.execute("BEGIN; SELECT outbox.emit('prepared', '1'); PREPARE TRANSACTION 'early'")
    for stream in streams.values():
        stream.start().pause()

    # None of these leaves an event waiting.
    db.execute("BEGIN; SELECT outbox.emit('idle', '1'); ROLLBACK; DELETE FROM idle_outbox")
    db.execute(
        "BEGIN; CREATE TABLE t (); SAVEPOINT s; SELECT outbox.emit('idle', '1'); ROLLBACK TO s; COMMIT"
    )
    wait_until(lambda: all(stream.status()["lag"] == timedelta(0) for stream in streams.values()))
    committed = {}
    for name, statement in WRITES.items():
        before = now(db)
        db.execute(statement)
        committed[name] = (before, now(db))
    db.execute(WRITES["plain"])

    def assert_ages():
        wait_until(lambda: all(streams[name].status()["lag"] for name in WRITES))
        for name, (before, after) in committed.items():
            # The query reads the clock a second time.
            start = now(db)
            since = waits_since(db, name)
            assert before <= since + (now(db) - start) and since - (now(db) - start) <= after, name
        wait_until(lambda: streams["idle"].status()["lag"] == timedelta(0))

    cluster.restart()
    assert_ages()
    # Without a slot, the WAL can no longer tell.
    streams["plain"].drop_slot()
    cluster.restart()
    assert_ages()

    streams["plain"].resume()
    assert len(streams["plain"].events()) >= 3
    wait_until(lambda: streams["plain"].status()["lag"] == timedelta(0))
    streams["plain"].pause()
    wait_until(lambda: streams["plain"].status()["lag"] == timedelta(0))


def start_rejecting(db, receiver, on_error):
    receiver.rule = Reply(422)
    call(db, "create_event_type", "a")
    call(db, "create_sink", "hook", "http", {"url": receiver.url})
    call(db, "create_stream", "s", "hook", ["a"], on_error=on_error)
    emit_numbers(db, "a", 1, 3)
    db.wait_for_delivery("s")


def test_skipping_is_an_error_until_an_event_arrives_or_the_loss_is_accepted(cluster, db, receiver):
    start_rejecting(db, receiver, "skip")
    assert problems(db) == [("error", "events_skipped")]
    cluster.restart()
    db.wait_for_delivery("s")
    assert problems(db) == [("error", "events_skipped")]

    receiver.rule = None
    emit_numbers(db, "a", 4, 4)
    wait_until(lambda: problems(db) == [("warning", "events_skipped")])
    assert db.rows("SELECT FROM outbox.diagnose('0') WHERE problem = 'events_skipped'") == []
    db.execute(db.value("SELECT fix FROM outbox.diagnose()"))
    assert problems(db) == []


def test_dead_letters_are_counted_once_and_wait_until_they_are_redriven(db, receiver):
    def counts():
        command = [machine.program("pg_outbox"), "status", "-d", db.dsn]
        table, data = (
            subprocess.run(each, capture_output=True, text=True, check=False, env=client_environment()).stdout
            for each in (command, [*command, "--json"])
        )
        [stream] = json.loads(data)["streams"]
        printed = dict(zip(*(line.split() for line in table.splitlines()[:2]), strict=False))
        return stream["dead_lettered"], stream["dead_letters"], printed["DEAD"]

    start_rejecting(db, receiver, "dead_letter")
    call(db, "redrive", "s")
    db.wait_for_delivery("s")
    assert db.column("SELECT attempts FROM outbox.dead_letters") == [2, 2, 2]
    assert db.status("s")["dead_lettered"] == 3
    assert counts() == (3, 3, "3")
    assert problems(db) == [("error", "dead_letters")]

    receiver.rule = None
    call(db, "redrive", "s")
    db.wait_for_delivery("s")
    assert counts() == (3, 0, "0")
    assert problems(db) == []
