"""A fast shutdown waits for no stream, and streams carry on after it."""

import time

import pytest

from harness.stalling import slots, stall, wait_for_scheduler_steps
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(brisk_cluster):
    return brisk_cluster


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e")
    return db


def restart_promptly(cluster, while_down=lambda: None):
    start = time.monotonic()
    cluster.stop("fast")
    seconds = time.monotonic() - start
    while_down()
    cluster.start()
    assert seconds < 5


@pytest.mark.parametrize(
    "phase", [pytest.param("streaming", marks=pytest.mark.smoke), "large transaction", "catch-up"]
)
def test_fast_shutdown_does_not_wait_for_a_hung_sink(db, receiver, phase):
    stream, owed = stall(db, receiver, phase)
    restart_promptly(db.cluster, stream.answer)
    assert stream.numbers() == owed


def test_fast_shutdown_does_not_wait_for_slot_creation(db, folder):
    db.execute("BEGIN")
    emit_numbers(db, "e", 1, 1)
    db.execute("PREPARE TRANSACTION 'in the way'")
    stream = FileStream(db, folder)
    wait_until(lambda: db.value("SELECT true FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted"))
    assert "creating the replication slot" in stream.status()["last_error"]
    restart_promptly(db.cluster)
    db.execute("COMMIT PREPARED 'in the way'")
    assert stream.numbers() == [1]
    assert len(slots(db)) == 1


def test_stream_starts_only_when_its_transaction_commits(db, folder):
    emit_numbers(db, "e", 1, 1)
    db.execute("BEGIN")
    FileStream(db, folder, name="rolled_back")
    db.execute("ROLLBACK; BEGIN")
    FileStream(db, folder, name="abandoned")
    db.execute("PREPARE TRANSACTION 'abandoned'")
    db.execute("ROLLBACK PREPARED 'abandoned'")
    db.execute("BEGIN")
    stream = FileStream(db, folder)
    db.execute("PREPARE TRANSACTION 'stream'")
    db.cluster.restart()
    wait_for_scheduler_steps(db, 0)
    assert slots(db) == []

    db.execute("COMMIT PREPARED 'stream'")
    assert stream.numbers() == [1]
    assert slots(db) == [stream.status()["slot_name"]]
