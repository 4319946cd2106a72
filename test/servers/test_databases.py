"""Dropping, copying and renaming a database with streams, and dropping the extension."""

import psycopg
import pytest

from harness import machine
from harness.stalling import slots, stall
from harness.streams import FileStream, call, emit_numbers, refusal
from harness.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(brisk_cluster):
    return brisk_cluster


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e")
    return db


def all_slots(db):
    return db.column("SELECT slot_name FROM pg_replication_slots")


@pytest.mark.smoke
@pytest.mark.parametrize("options", ["", "WITH (FORCE)"])
def test_owner_drops_a_database_whose_sink_hangs(db, admin, receiver, options):
    admin.execute(f"CREATE ROLE keeper LOGIN; ALTER DATABASE {db.name} OWNER TO keeper")
    stall(db, receiver, "streaming")
    db.close()
    admin.connect("keeper").execute(f"DROP DATABASE {db.name} {options}")
    assert all_slots(admin) == []
    assert admin.value("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_outbox relay'") == 0


def test_refused_drop_database_leaves_streams_running(db, admin, folder):
    stream = FileStream(db, folder).start()
    relay = stream.status()["relay_pid"]
    admin.execute("CREATE ROLE stranger LOGIN")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        admin.connect("stranger").execute(f"DROP DATABASE {db.name}")
    with pytest.raises(psycopg.errors.ActiveSqlTransaction), admin.connection.transaction():
        admin.execute(f"DROP DATABASE {db.name}")
    assert stream.status()["relay_pid"] == relay

    # This one gets as far as waiting for our own session to leave.
    admin.execute("SET statement_timeout = '300ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        admin.execute(f"DROP DATABASE {db.name}")
    admin.execute("RESET statement_timeout")
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]


def test_databases_are_dropped_at_every_stage_of_their_workers_start(cluster, admin, folder):
    stages = [
        "SELECT true",
        "SELECT true FROM pg_stat_activity WHERE backend_type = 'pg_outbox scheduler' AND datname = 'brief'",
        "SELECT relay_pid IS NOT NULL FROM outbox.status",
        "SELECT true FROM pg_replication_slots",
        "SELECT delivered > 0 FROM outbox.status",
    ]
    start = len(cluster.log())
    for stage in stages:
        for options in ("", "WITH (FORCE)"):
            with cluster.create_database("brief") as brief:
                call(brief, "create_event_type", "e")
                emit_numbers(brief, "e", 1, 1)
                FileStream(brief, folder)
                wait_until(lambda: brief.value(stage))  # noqa: B023
            admin.execute(f"DROP DATABASE brief {options}")
            assert all_slots(admin) == []
    assert "WARNING" not in cluster.log(start)
    wait_until(
        lambda: admin.value("SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'outbox'") == 1
    )


def test_copy_of_a_database_is_inert_and_the_original_carries_on(db, admin, folder):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]
    db.close()
    admin.execute(f"CREATE DATABASE copy TEMPLATE {db.name}")

    with db.cluster.database("copy") as copy:
        emit_numbers(copy, "e", 100, 100)
        emit_numbers(db, "e", 2, 2)
        assert stream.numbers() == [1, 2]
        assert "restored or copied" in copy.wait_for_state("s", "stopped")["last_error"]
        assert slots(copy) == []

        call(copy, "alter_sink", "s", {"path": str(folder / "copy.jsonl")})
        call(copy, "resume_stream", "s")
        copy.wait_for_delivery("s")
        assert [event["data"]["n"] for event in machine.json_lines(folder / "copy.jsonl")] == [1, 100]
        assert len(all_slots(db)) == 2
    assert stream.numbers() == [1, 2]


def test_renamed_database_keeps_its_slot(db, admin, folder):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    before = slots(db)
    db.close()
    start = len(db.cluster.log())
    admin.execute(f"ALTER DATABASE {db.name} RENAME TO renamed")
    with db.cluster.database("renamed") as stream.db:
        emit_numbers(stream.db, "e", 2, 2)
        assert (stream.numbers(), slots(stream.db)) == ([1, 2], before)
    assert "recovering" not in db.cluster.log(start)


@pytest.mark.parametrize("state", ["running", "paused", "stalled"])
def test_drop_extension_leaves_no_slot_or_worker(db, folder, receiver, state):
    if state == "stalled":
        stall(db, receiver, "catch-up")
    elif (stream := FileStream(db, folder).start()) and state == "paused":
        stream.pause()
    start = len(db.cluster.log())
    db.execute(f"SET outbox.allow_data_loss = {state == 'stalled'}")
    assert "CASCADE" in refusal(db, "DROP EXTENSION pg_outbox")
    db.execute("SET lock_timeout = '10s'; DROP EXTENSION pg_outbox CASCADE")
    wait_until(lambda: not slots(db))
    workers = "SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'outbox' AND datname = %s"
    wait_until(lambda: db.value(workers, [db.name]) == 0)
    assert "WARNING" not in db.cluster.log(start)

    db.execute("CREATE EXTENSION pg_outbox")
    call(db, "create_event_type", "again")
    stream = FileStream(db, folder, name="again")
    emit_numbers(db, "again", 1, 1)
    assert stream.numbers() == [1]
