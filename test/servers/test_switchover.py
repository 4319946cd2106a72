"""Slots that a cluster manager copies, moves or makes, and those that a former primary is left with."""

import re

import pytest

from harness import machine
from harness.cluster import server_version
from harness.stalling import BRISK, slots, wait_for_error
from harness.streams import FileStream, call
from harness.waiting import wait_until

CLEANERS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_outbox slot cleaner'"


@pytest.fixture
def db(make_cluster):
    cluster = make_cluster(BRISK | {"autovacuum": "off", "wal_keep_size": "128MB"}, plugins=["pg_outbox"])
    with cluster.create_database() as database:
        database.execute("CREATE TABLE fleeting (id serial PRIMARY KEY, payload jsonb)")
        call(database, "register_table", "fleeting", "f")
        yield database
    assert not cluster.crashes()


@pytest.fixture
def standby(db):
    """Named before `stream`, it has all the WAL that the stream's slot needs."""
    return db.cluster.standby()


@pytest.fixture
def stream(db, folder):
    return FileStream(db, folder).start()


def emit(db, n):
    """An event that only the WAL has."""
    db.execute(f"""INSERT INTO fleeting (payload) VALUES ('{{"n": {n}}}'); DELETE FROM fleeting""")


def wait_for_replay(db, standby):
    lsn = db.value("SELECT pg_current_wal_flush_lsn()")
    with standby.database() as session:
        wait_until(lambda: session.value("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [lsn]))


def copy_slot(stream, standby):
    """As Patroni does, but with all of the slot's directory."""
    standby.stop()
    slot = stream.db.cluster.data / "pg_replslot" / stream.status()["slot_name"]
    machine.run_as_server("cp", "-r", slot, standby.data / "pg_replslot")
    standby.start()


def advance(stream, cluster, lsn):
    with cluster.database(stream.db.name) as session:
        session.execute("SELECT pg_replication_slot_advance(slot_name, %s) FROM outbox.status", [lsn])


def switch(stream, standby, mode="fast"):
    wait_for_replay(stream.db, standby)
    stream.db.cluster.stop(mode)
    standby.promote()
    stream.db = standby.database(stream.db.name)
    return stream.db


def wait_for_gap(db):
    wait_for_error(db, "s", "ends at")
    status = db.status("s")
    assert status["state"] == "stopped"
    return status["last_error"]


@pytest.mark.smoke
@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_copied_slot_that_is_not_ahead_is_used(db, standby, stream, mode):
    copy_slot(stream, standby)
    emit(db, 1)
    assert stream.numbers() == [1]
    position = "SELECT confirmed_flush_lsn FROM pg_replication_slots"
    wait_for_replay(db, standby)
    advance(stream, standby, db.value(position))
    emit(db, 2)
    assert stream.numbers() == [1, 2]
    if mode == "fast":
        db.cluster.reload({"outbox.enabled": "off"})
        wait_until(lambda: stream.status()["relay_pid"] is None)
    emit(db, 3)

    promoted = switch(stream, standby, mode)
    emit(promoted, 4)
    sent = stream.numbers()
    assert (sent if mode == "fast" else list(dict.fromkeys(sent))) == [1, 2, 3, 4]
    assert "its replication slot" not in standby.log()


@pytest.mark.parametrize("how", ["advanced", "made anew"])
def test_a_copied_slot_that_is_ahead_is_refused(db, standby, stream, how):
    standby.reload({"outbox.enabled": "off"})
    if how == "advanced":
        copy_slot(stream, standby)
    stream.pause()
    emit(db, 1)
    wait_for_replay(db, standby)
    if how == "advanced":
        advance(stream, standby, db.value("SELECT pg_current_wal_flush_lsn()"))
    promoted = switch(stream, standby)
    if how == "made anew":
        promoted.execute(
            "SELECT pg_create_logical_replication_slot(slot_name, 'pg_outbox') FROM outbox.status"
        )
    standby.reload({"outbox.enabled": "on"})
    assert "is ahead of the stream after a failover" in wait_for_gap(promoted)


@pytest.mark.parametrize("vacuum", ["VACUUM pg_attribute, pg_class", "VACUUM FULL pg_attribute"])
def test_a_copied_slot_whose_catalog_rows_are_gone_is_refused(db, standby, stream, vacuum):
    copy_slot(stream, standby)
    stream.drop_slot()
    emit(db, 1)
    db.execute("ALTER TABLE fleeting ALTER payload SET NOT NULL, ADD note text")
    db.execute(vacuum)
    promoted = switch(stream, standby)
    # From 16 on, the standby itself invalidates a slot when it replays the pruning of a catalog.
    cause = "needs catalog rows" + ("|was invalidated" if server_version() >= 16 else "")
    assert re.search(cause, wait_for_gap(promoted))


def test_a_copied_slot_whose_wal_is_missing_is_refused(db, stream):
    stream.pause()
    standby = db.cluster.standby()
    copy_slot(stream, standby)
    assert "needs WAL that this server does not have" in wait_for_gap(switch(stream, standby))


def test_a_copied_slot_that_would_pass_over_changes_is_refused(db, standby, stream):
    # The slot comes to start where a transaction is running. A server without the primary's snapshot
    # file then decodes nothing until the next one has ended too.
    db.execute("CREATE TABLE other ()")
    first, second = db.connect(), db.connect()
    first.execute("BEGIN; INSERT INTO other DEFAULT VALUES")
    start = db.value("SELECT pg_current_wal_insert_lsn()")
    db.wait_for_delivery("s")
    second.execute("BEGIN; INSERT INTO other DEFAULT VALUES")
    first.execute("COMMIT")

    def has_moved():
        emit(db, 0)
        db.wait_for_delivery("s")
        return db.value("SELECT restart_lsn >= %s::pg_lsn FROM pg_replication_slots", [start])

    wait_until(has_moved)
    stream.pause()
    copy_slot(stream, standby)
    emit(db, 1)
    second.execute("COMMIT")
    assert "was copied too shortly before" in wait_for_gap(switch(stream, standby))


@pytest.mark.parametrize("state", ["running", "paused"])
def test_without_a_slot_the_gap_ends_at_the_promotion_and_is_named(db, standby, stream, state):
    emit(db, 1)
    assert stream.numbers() == [1]
    if state == "paused":
        stream.pause()
    promoted = switch(stream, standby)
    wait_until(lambda: slots(promoted), 10)
    gap = wait_for_gap(promoted)
    assert "public.fleeting" in gap
    begin, end = re.findall(r"[0-9A-F]+/[0-9A-F]+", gap)
    in_order = "SELECT %s::pg_lsn <= pg_last_wal_replay_lsn() AND pg_last_wal_replay_lsn() < %s::pg_lsn"
    assert promoted.value(in_order, [begin, end])

    emit(promoted, 2)
    standby.restart("immediate")
    assert wait_for_gap(promoted) == gap
    assert len(stream.written()) == 1
    if state == "paused":
        stream.resume()
        assert "is still stopped" in promoted.notices[-1]
        assert wait_for_gap(promoted) == gap
    stream.resume()
    assert stream.numbers() == [1, 2]


def test_a_slot_that_another_client_moves_after_a_crash_is_noticed(db, stream):
    db.cluster.configure({"outbox.enabled": "off"})
    db.cluster.restart("immediate")
    emit(db, 1)
    advance(stream, db.cluster, db.value("SELECT pg_current_wal_flush_lsn()"))
    db.cluster.reload({"outbox.enabled": "on"})
    wait_for_error(db, "s", "was moved by another client")


@pytest.mark.smoke
def test_a_former_primary_drops_its_streams_slots_once_they_are_taken_over(db, stream, folder):
    first = db.cluster
    call(db, "create_event_type", "e")
    FileStream(db, folder, "{e}", name="paused").start().pause()
    FileStream(db, folder, "{e}", name="dropped").start()
    db.execute("SELECT pg_create_logical_replication_slot('client', 'pg_outbox')")
    second = first.standby({"outbox.enabled": "off"})
    promoted = switch(stream, second)
    first.follow(second)

    names = dict(db.rows("SELECT stream, slot_name FROM outbox.status"))
    call(promoted, "drop_stream", "dropped", force=True)
    wait_until(lambda: names["dropped"] not in slots(db), 10)
    assert set(slots(db)) == {"client", names["s"], names["paused"]}

    first.reload({"outbox.max_retained_wal": "1MB"})
    second.reload({"outbox.enabled": "on"})
    wait_until(lambda: slots(db) == ["client"], explain=lambda: slots(db))
    wait_until(lambda: db.value(CLEANERS) == 0)

    # A copy of the new primary's slot is not left from this server's own time.
    wait_for_gap(promoted)
    copy_slot(stream, first)
    assert set(slots(db)) == {"client", names["s"]}
    assert db.value(CLEANERS) == 0
    assert "pg_outbox slot cleaner" not in first.log().split("starting PostgreSQL")[-1]

    # Nothing moves the copy, which is reported.
    promoted.execute("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 2000000))")
    stream.resume()
    emit(promoted, 1)
    query = "SELECT fix FROM outbox.diagnose() WHERE problem = 'wal_over_limit'"
    db.execute(wait_until(lambda: db.value(query)))
    assert slots(db) == ["client"]
