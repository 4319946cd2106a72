"""A base backup or a point-in-time recovery sends nothing until it is told to."""

import pytest

from harness.stalling import BRISK, slots, wait_for_scheduler_steps
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until


@pytest.fixture
def db(make_cluster):
    with make_cluster(BRISK).create_database() as database:
        call(database, "create_event_type", "e")
        yield database


def assert_inert(copy, stream):
    status = copy.status(stream.name)
    assert status["state"] == "stopped"
    assert f"outbox.resume_stream('{stream.name}')" in status["last_error"]
    assert "copied from a backup" in status["last_error"]
    wait_for_scheduler_steps(copy, 0.1)
    assert (stream.written(), slots(copy)) == ([], [])


@pytest.mark.smoke
def test_a_base_backup_is_stopped_in_every_database_until_resumed(db, folder):
    first = FileStream(db, folder).start()
    closed = db.cluster.create_database("closed")
    call(closed, "create_event_type", "e")
    second = FileStream(closed, folder, name="t").start()
    db.execute("ALTER DATABASE closed ALLOW_CONNECTIONS false")
    backup = db.cluster.backup()
    backup.start()

    first.db = copy = backup.database(db.name)
    emit_numbers(copy, "e", 1, 1)
    assert_inert(copy, first)
    backup.restart("immediate")
    assert_inert(copy, first)
    first.resume()
    assert first.numbers() == [1]
    new = FileStream(copy, folder, name="new").start()

    # No worker has seen this database before the restarts.
    backup.restart()
    copy.execute("ALTER DATABASE closed ALLOW_CONNECTIONS true")
    second.db = backup.database("closed")
    emit_numbers(second.db, "e", 1, 1)
    assert_inert(second.db, second)
    emit_numbers(copy, "e", 2, 2)
    assert first.numbers() == new.numbers() == [1, 2]
    assert db.status("s")["state"] == "streaming"

    backup_of_backup = backup.backup()
    backup_of_backup.start()
    assert backup_of_backup.database(db.name).status("s")["state"] == "stopped"


def test_a_point_in_time_recovery_is_stopped_with_its_jobs(db, folder):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 100000)")
    call(db, "capture", "t", "row")
    call(db, "backfill", "t", "row", rows_per_second=1, chunk_size=1)
    query = "SELECT 'k' AS key, '{}'::jsonb AS payload WHERE $1 > $2"
    call(db, "create_publisher", "p", "tick", query, start_at="2100-01-01", step="1 hour")
    stream = FileStream(db, folder, "{e}").start()
    target = {"recovery_target_name": "here", "recovery_target_action": "promote"}
    backup = db.cluster.backup(target | {"restore_command": f"cp {db.cluster.data}/pg_wal/%f %p"})
    db.cluster.reload({"wal_keep_size": "128MB"})
    db.execute("SELECT pg_create_restore_point('here'), pg_switch_wal()")
    (backup.data / "recovery.signal").touch()
    backup.start()
    backup.wait_for_log("ready to accept connections")

    stream.db = copy = backup.database(db.name)
    emit_numbers(copy, "e", 1, 1)
    assert_inert(copy, stream)
    states = "SELECT state FROM outbox.publishers UNION ALL SELECT state FROM outbox.backfills"
    assert copy.column(states) == ["stopped", "stopped"]

    # The verdict reaches a standby of the copy, and so does a resumption.
    call(copy, "resume_backfill", "t", "row")
    standby = backup.standby({"recovery_target_name": None})
    backup.stop()
    standby.promote()
    stream.db = promoted = standby.database(db.name)
    assert_inert(promoted, stream)
    assert promoted.column(states) == ["stopped", "running"]
    call(promoted, "resume_publisher", "p")
    stream.resume()
    assert stream.numbers() == [1]
    assert "stopped" not in promoted.column(states)


def test_a_recovery_that_ends_in_standby_mode_goes_on(db, folder):
    stream = FileStream(db, folder).start()
    backup = db.cluster.backup({"recovery_target": "immediate", "restore_command": "false"})
    (backup.data / "recovery.signal").touch()
    backup.start()
    backup.wait_for_log("pausing at the end of recovery")
    backup.stop()
    backup.configure({"recovery_target": None})
    (backup.data / "recovery.signal").unlink()
    backup.follow(db.cluster)
    db.cluster.stop()
    backup.promote()

    stream.db = backup.database(db.name)
    emit_numbers(stream.db, "e", 1, 1)
    wait_until(stream.written)
    assert stream.numbers() == [1]
