"""What a quiet or stalled stream costs the rest of the cluster."""

import pytest

from harness.cluster import Cluster
from harness.stalling import BRISK, stall, wait_for_scheduler_steps
from harness.streams import FileStream, await_horizons, call, emit_numbers
from harness.waiting import wait_until


@pytest.fixture(scope="module")
def cluster():
    """Autovacuum would hold back what these tests measure, and take transaction ids."""
    with Cluster({**BRISK, "autovacuum": "off"}) as own:
        yield own


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e")
    return db


def make_noise(db):
    """Leaves the WAL in a new segment, and returns a position in the one before."""
    db.execute("CREATE TABLE noise AS SELECT generate_series(1, 20000); DROP TABLE noise")
    position = db.value("SELECT pg_current_wal_lsn()")
    for _ in range(2):
        db.execute("SELECT pg_current_xact_id()")
        db.execute("SELECT pg_switch_wal()")
    db.execute("SELECT pg_current_xact_id()")
    return position


def wait_until_vacuum_removes_new_garbage(db):
    db.execute("CREATE TABLE garbage AS SELECT 1")
    db.execute("DELETE FROM garbage")

    def is_removed():
        db.execute("VACUUM garbage")
        return db.value("SELECT pg_relation_size('garbage') = 0")

    wait_until(is_removed, 10, lambda: db.rows("SELECT backend_type, backend_xmin FROM pg_stat_activity"))
    db.execute("DROP TABLE garbage")


@pytest.mark.parametrize("where", ["here", "in another database"])
def test_quiet_outbox_holds_back_neither_wal_nor_vacuum(db, admin, folder, where):
    stream = FileStream(db, folder).start()
    wait_until_vacuum_removes_new_garbage(db)
    noisy = db if where == "here" else admin
    xid = noisy.value("SELECT pg_current_xact_id()::text::int")
    position = make_noise(noisy)
    has_passed = """
        SELECT confirmed_flush_lsn > %(lsn)s::pg_lsn AND restart_lsn > %(lsn)s::pg_lsn
               AND catalog_xmin::text::int > %(xid)s FROM pg_replication_slots"""
    wait_until(
        lambda: db.value(has_passed, {"lsn": position, "xid": xid}),
        10,
        lambda: (position, xid, db.dicts("TABLE pg_replication_slots")),
    )
    assert stream.written() == []


@pytest.mark.parametrize("phase", ["large transaction", "catch-up"])
def test_stalled_sink_holds_back_neither_vacuum_nor_schema_changes(db, receiver, phase):
    stream, owed = stall(db, receiver, phase)
    db.execute("SET lock_timeout = '5s'; ALTER TABLE e_outbox ADD note text")
    wait_until_vacuum_removes_new_garbage(db)
    db.execute("VACUUM FULL e_outbox")

    stream.answer()
    call(db, "alter_sink", "s", {"url": receiver.url + "/again"})
    assert stream.numbers() == owed


def test_idle_stream_consumes_no_transaction_ids(db, folder):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]
    await_horizons(db, "s", "e_outbox")

    def stays_idle():
        next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())"
        before = db.value(next_xid)
        wait_for_scheduler_steps(db)
        return db.value(next_xid) == before

    # One more horizon is due if another transaction began before the relay read the event.
    assert stays_idle() or stays_idle()
