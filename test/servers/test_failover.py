"""Standbys, promotion and physical copies."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness.cluster import Cluster, server_version
from harness.stalling import BRISK, slots, wait_for_error, wait_for_scheduler_steps
from harness.streams import FileStream, call, emit_numbers, first_copies_by_key
from harness.waiting import wait_until

RECOVERY = "its replication slot is gone; recovering from the rows in its outboxes"
WORKERS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type LIKE 'pg_outbox%'"

needs_failover_slots = pytest.mark.skipif(server_version() < 17, reason="failover slots came with 17")


@pytest.fixture
def primary(make_cluster):
    cluster = make_cluster(BRISK)
    yield cluster
    assert not cluster.crashes()


@pytest.fixture
def db(primary):
    with primary.create_database() as database:
        call(database, "create_event_type", "e")
        yield database


def wait_for_replay(db, standby):
    lsn = db.value("SELECT pg_current_wal_flush_lsn()")
    with standby.database() as session:
        wait_until(lambda: session.value("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [lsn]))


def fail_over(db, standby):
    db.cluster.stop("immediate")
    standby.promote()
    return standby.database(db.name)


def require_synchronous_standby(db):
    standby = db.cluster.standby()
    db.cluster.reload({"synchronous_standby_names": "*"})
    wait_until(lambda: db.value("SELECT sync_state = 'sync' FROM pg_stat_replication"))
    return standby


def standby_with_slot(db):
    """A standby that the primary's failover slots wait for, and that can copy them."""
    db.execute("SELECT pg_create_physical_replication_slot('standby', true)")
    standby = db.cluster.standby({"primary_slot_name": "standby", "hot_standby_feedback": "on"})
    db.cluster.reload({"synchronized_standby_slots": "standby"})
    return standby


def write_until_cut_off(session, key):
    """Emit 1, 2, 3... under one key, and return the last number whose commit was acknowledged."""
    committed = 0
    try:
        while True:
            call(session, "emit", "e", {"n": committed + 1}, key=key)
            committed += 1
    except psycopg.OperationalError:
        return committed


@pytest.mark.smoke
def test_promotion_under_load_loses_nothing_and_keeps_order(db, folder):
    # Retention runs too, so the standby lacks rows that the primary has delivered.
    call(db, "alter_event_type", "e", retention="1 ms")
    stream = FileStream(db, folder).start()
    standby = require_synchronous_standby(db)
    with standby.database(db.name) as on_standby:
        status = on_standby.status("s")
        assert status["state"] == "stopped"
        assert "standby" in status["last_error"]
        assert on_standby.value(WORKERS) == 0

    with ThreadPoolExecutor() as pool:
        writers = {key: pool.submit(write_until_cut_off, db.connect(), key) for key in "abc"}
        try:
            wait_until(lambda: stream.status()["delivered"] > 300 + db.value("SELECT count(*) FROM e_outbox"))
            # Leave a backlog that only the new primary can send.
            stream.pause()
            last = db.value("SELECT last_value FROM outbox._seq")
            wait_until(lambda: db.value("SELECT max(seq) > %s FROM e_outbox", [last + 100]))
        finally:
            promoted = fail_over(db, standby)

    with promoted:
        stream.db = promoted
        stream.resume()
        call(promoted, "emit", "e", {"n": 1}, key="after")
        received = first_copies_by_key(stream.events())
    assert received.pop("after") == [1]
    for key, writer in writers.items():
        # The commit that the crash interrupted may have reached the standby.
        assert len(received[key]) - writer.result() in (0, 1)
        assert received[key] == list(range(1, len(received[key]) + 1))
    assert standby.log().count(RECOVERY) == 1
    assert not standby.crashes()


def test_promotion_starts_streams_unless_events_may_be_missing(db, folder):
    db.execute("CREATE TABLE mutable (id int PRIMARY KEY, payload jsonb)")
    call(db, "register_table", "mutable", "m")
    complete = FileStream(db, folder, "{e}", name="complete").start()
    doubtful = FileStream(db, folder, "{m}", name="doubtful").start()
    standby = db.cluster.standby()
    doubtful.pause()
    db.execute("""INSERT INTO mutable VALUES (1, '{"n": 1}')""")
    wait_for_replay(db, standby)

    with fail_over(db, standby) as promoted:
        complete.db = doubtful.db = promoted
        emit_numbers(promoted, "e", 1, 2)
        assert complete.numbers() == [1, 2]

        doubtful.resume()
        reason = promoted.wait_for_state("doubtful", "stopped")["last_error"]
        assert "events may be missing" in reason
        assert "mutable" in reason
        assert "outbox.resume_stream('doubtful')" in reason
        assert doubtful.written() == []
        doubtful.resume()
        assert doubtful.numbers() == [1]


def test_switching_back_does_not_trust_the_slot_left_behind(db, folder):
    first = db.cluster
    stream = FileStream(db, folder).start()
    second = first.standby()
    first.stop()
    second.promote()
    (first.data / "standby.signal").touch()
    first.configure({"primary_conninfo": second.database().dsn})
    first.start()

    with second.database(db.name) as interim:
        stream.db = interim
        call(interim, "create_event_type", "f", retention="1 ms")
        emit_numbers(interim, "f", 1, 3)
        assert stream.numbers() == [1, 2, 3]
        wait_until(lambda: interim.value("SELECT count(*) FROM f_outbox") == 0)
        # The first server's slot cannot stop this from removing what decoding there would need.
        stream.drop_slot()
        interim.execute("ALTER TABLE f_outbox RENAME TO renamed_outbox")
        interim.execute("VACUUM")
        emit_numbers(interim, "e", 4, 4)
    second.stop()
    first.promote()

    stream.db = db
    stream.resume()
    assert stream.numbers() == [1, 2, 3, 4]
    assert "recovering from the rows in its outboxes" in first.log()
    assert slots(db) == [stream.status()["slot_name"]]


@needs_failover_slots
@pytest.mark.smoke
def test_synchronized_slot_carries_on_after_promotion(db, folder):
    # Its events are in the WAL only, so no catch-up could stand in for the slot.
    db.execute("CREATE TABLE fleeting (id int PRIMARY KEY, payload jsonb)")
    call(db, "register_table", "fleeting", "f")
    emit = "INSERT INTO fleeting SELECT {0}, jsonb_build_object('n', {0}); DELETE FROM fleeting".format
    standby = standby_with_slot(db)
    stream = FileStream(db, folder).start()
    assert db.column("SELECT failover FROM pg_replication_slots WHERE slot_type = 'logical'") == [True]
    db.execute(emit(1))
    assert stream.numbers() == [1]

    with standby.database(db.name) as on_standby:
        # The backup's connection string names no database, which synchronization needs.
        on_standby.execute(f"ALTER SYSTEM SET primary_conninfo = '{db.dsn}'")
        standby.reload({"wal_receiver_status_interval": "1s", "sync_replication_slots": "on"})

        def is_synchronized():
            db.execute("SELECT pg_current_xact_id()")
            db.wait_for_delivery("s")
            wait_for_replay(db, standby)
            return on_standby.value("SELECT synced AND NOT temporary FROM pg_replication_slots")

        wait_until(is_synchronized, explain=standby.log)
    stream.pause()
    db.execute(emit(2))
    wait_for_replay(db, standby)

    with fail_over(db, standby) as promoted:
        stream.db = promoted
        stream.resume()
        promoted.execute(emit(3))
        assert stream.numbers() == [1, 2, 3]
    assert "its replication slot" not in standby.log()


@needs_failover_slots
@pytest.mark.parametrize("phase", ["streaming", "catch-up"])
def test_events_wait_for_synchronized_standby_slots(db, folder, phase):
    standby = standby_with_slot(db)
    stream = FileStream(db, folder).start() if phase == "streaming" else None
    standby.stop()
    emit_numbers(db, "e", 1, 3)
    stream = stream or FileStream(db, folder)

    wait_for_error(db, "s", "synchronized_standby_slots")
    assert stream.written() == []
    standby.start()
    assert stream.numbers() == [1, 2, 3]
    wait_until(lambda: stream.status()["last_error"] is None)


@pytest.mark.parametrize("phase", ["streaming", "catch-up"])
def test_nothing_is_sent_ahead_of_a_synchronous_standby(db, folder, phase):
    standby = require_synchronous_standby(db)
    stream = FileStream(db, folder).start() if phase == "streaming" else None
    standby.stop()
    db.execute("SET synchronous_commit = local")

    with ThreadPoolExecutor() as pool:
        commit = pool.submit(emit_numbers, db.connect(), "e", 1, 3)
        try:
            wait_until(lambda: db.value("SELECT true FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
            stream = stream or FileStream(db, folder)
            wait_for_error(db, "s", "synchronous standby" if phase == "streaming" else "transaction")
            assert not call(db, "wait_for_delivery", "s", "1s")
            assert stream.status()["last_error"]
            assert db.value("SELECT count(*) FROM e_outbox") == 0
            assert stream.written() == []
        finally:
            standby.start()
    commit.result()
    assert stream.numbers() == [1, 2, 3]
    wait_until(lambda: stream.status()["last_error"] is None)


def test_disabled_clone_neither_sends_nor_deletes(db, folder):
    call(db, "create_event_type", "uncovered", retention="1 hour", purge_uncovered=True)
    stream = FileStream(db, folder, "{e}").start()
    with Cluster({**db.cluster.settings, "outbox.enabled": "off"}, primary=db.cluster) as clone:
        clone.promote()
        stream.db = copy = clone.database(db.name)
        emit_numbers(copy, "e", 1, 1)
        copy.execute("INSERT INTO uncovered_outbox (payload, occurred_at) VALUES ('{}', '2000-01-01')")

        status = stream.status()
        assert (status["state"], status["relay_pid"]) == ("stopped", None)
        assert "outbox.enabled is off" in status["last_error"]
        wait_for_scheduler_steps(copy)
        assert (stream.written(), slots(copy)) == ([], [])
        assert copy.value("SELECT count(*) FROM uncovered_outbox") == 1

        clone.reload({"outbox.enabled": "on"})
        assert stream.numbers() == [1]
        wait_until(lambda: copy.value("SELECT count(*) FROM uncovered_outbox") == 0)
        copy.close()


@pytest.mark.parametrize("how", ["lagging standby", "point in time"])
def test_new_primary_that_is_behind_sends_every_row_it_has(db, folder, how):
    stream = FileStream(db, folder).start()
    stream.pause()
    target = {"recovery_target_name": "here", "recovery_target_action": "promote"}
    standby = db.cluster.standby(target if how == "point in time" else {})
    emit_numbers(db, "e", 1, 2)
    if how == "point in time":
        db.execute("SELECT pg_create_restore_point('here'), pg_switch_wal()")
        standby.wait_for_log("ready to accept connections")
    else:
        wait_for_replay(db, standby)
        standby.promote()
    emit_numbers(db, "e", 3, 4)
    stream.resume()
    assert stream.numbers() == [1, 2, 3, 4]

    # These take the transaction ids that the old primary had delivered.
    db.cluster.stop("immediate")
    stream.db = standby.database(db.name)
    emit_numbers(stream.db, "e", 5, 6)
    stream.resume()
    assert stream.numbers()[4:] == [1, 2, 5, 6]
