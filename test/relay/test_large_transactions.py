"""What a transaction with very many savepoints or bad events costs a relay."""

import os
import re
import time
from datetime import timedelta
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.races import frozen, held_at
from harness.streams import FileStream, call, numbers
from harness.waiting import wait_until

MEGABYTE = 1024 * 1024


@pytest.fixture(scope="module")
def cluster():
    with Cluster({"logical_decoding_work_mem": "1MB", "autovacuum": "off"}) as own:
        yield own
        assert not own.crashes()


@pytest.fixture
def db(db):
    db.execute("CREATE TABLE own (id serial, payload text); CREATE TABLE other (n int)")
    call(db, "register_table", "own", "own", append_only=True, order_column="id")
    yield db
    db.cluster.reload({"temp_file_limit": None, "logical_decoding_work_mem": "1MB"})


def in_savepoints(count, statement):
    """Each as `n` runs from 1. Every tenth is rolled back."""
    return f"""
        DO $$ BEGIN FOR n IN 1..{count} LOOP
            BEGIN {statement}; IF n % 10 = 0 THEN RAISE division_by_zero; END IF;
            EXCEPTION WHEN division_by_zero THEN END;
        END LOOP; END $$"""


EVENT = "INSERT INTO own (payload) VALUES (json_build_object('n', n, 'filling', repeat('x', 1000)))"


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory(pid, field):
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def test_events_in_savepoints_cost_little_more_than_without(db, folder):
    stream = FileStream(db, folder).start()
    relay = stream.status()["relay_pid"]
    count = 20_000
    start = cpu_seconds(relay)
    db.execute(f"DO $$ BEGIN FOR n IN 1..{count} LOOP {EVENT}; END LOOP; END $$")
    db.wait_for_delivery("s")
    plain = cpu_seconds(relay) - start

    db.execute(in_savepoints(count, EVENT))
    assert numbers(stream.events(60))[count:] == [n for n in range(1, count + 1) if n % 10]
    assert cpu_seconds(relay) - start - plain < 3 * plain + 0.3
    stream.pause()
    # One file for each savepoint would be thousands.
    assert db.value("SELECT spill_txns FROM pg_stat_replication_slots") < 10


def test_savepoints_on_another_table_take_little_memory(db, folder):
    stream = FileStream(db, folder).start()
    relay = stream.status()["relay_pid"]
    before = memory(relay, "VmHWM")
    db.execute(in_savepoints(150_000, "INSERT INTO other VALUES (n)"))
    db.wait_for_delivery("s")
    assert memory(relay, "VmHWM") - before < 12 * MEGABYTE


@pytest.mark.skipif("PG_OUTBOX_PRELOAD" in os.environ, reason="a sanitizer keeps what is freed")
def test_the_memory_of_a_large_transaction_is_given_back(db, folder):
    db.cluster.reload({"logical_decoding_work_mem": "64MB"})
    stream = FileStream(db, folder).start()
    relay = stream.status()["relay_pid"]
    before = memory(relay, "RssAnon")
    db.execute(in_savepoints(40_000, EVENT))
    db.wait_for_delivery("s")
    assert memory(relay, "VmHWM") - before > 30 * MEGABYTE
    assert memory(relay, "RssAnon") - before < 20 * MEGABYTE


def test_lag_shows_while_a_large_transaction_is_read(db, folder):
    stream = FileStream(db, folder).start()
    db.execute("INSERT INTO other VALUES (0)")
    wait_until(lambda: stream.status()["lag"] == timedelta(0) and stream.status()["lag_bytes"] == 0)
    with db.connect() as writer, held_at(db, "wal-partly-read") as point:
        # So that the relay finds the whole transaction at once.
        with frozen(db, "relay"):
            writer.execute("BEGIN; INSERT INTO other SELECT generate_series(1, 20000)")
            writer.execute("SELECT pg_switch_wal()")
        point.wait()
        assert stream.status()["lag"] > timedelta(0)


def mixed(db, good, bad):
    """One transaction, whose bad events lie between the good ones."""
    step = (good + bad) // good
    db.execute(f"""
        INSERT INTO own (payload)
        SELECT CASE WHEN n % {step} = 0 THEN json_build_object('n', n / {step})::text
                    ELSE repeat('bad ', 50) END
        FROM generate_series(1, {good + bad}) n""")


@pytest.mark.parametrize("source", ["WAL", "catch-up"])
def test_many_bad_events_need_no_temporary_files_and_a_restart_repeats_nothing(db, folder, source):
    good, bad = 6000, 24_000
    db.cluster.reload({"temp_file_limit": "2MB"})
    if source == "catch-up":
        mixed(db, good, bad)
    stream = FileStream(db, folder, on_error="dead_letter")
    if source == "WAL":
        stream.start()
        mixed(db, good, bad)
    wait_until(lambda: stream.status()["dead_lettered"] > 0, explain=lambda: str(stream.status()))

    start = time.monotonic()
    db.cluster.stop()
    assert time.monotonic() - start < 5
    assert len(stream.written()) < good
    db.cluster.start()
    assert numbers(stream.events(90)) == list(range(1, good + 1))
    assert db.rows("SELECT count(*), max(attempts) FROM outbox.dead_letters") == [(bad, 1)]
    assert stream.status()["dead_lettered"] == bad


def test_events_after_stored_dead_letters_are_read_under_their_own_ddl(db, folder):
    stream = FileStream(db, folder, on_error="dead_letter").start()
    db.execute("""
        BEGIN;
        ALTER TABLE own RENAME payload TO body;
        INSERT INTO own (body) SELECT 'bad' FROM generate_series(1, 1200);
        INSERT INTO own (body) VALUES ('{"n": 1}');
        ALTER TABLE own ADD fresh text;
        SELECT outbox.alter_table('own', payload_column => 'fresh');
        INSERT INTO own (fresh) SELECT 'bad' FROM generate_series(1, 1200);
        INSERT INTO own (fresh) VALUES ('{"n": 2}');
        ALTER TABLE own RENAME fresh TO last;
        COMMIT;""")
    assert stream.numbers() == [1, 2]
    assert db.rows("SELECT payload, count(*) FROM outbox.dead_letters GROUP BY 1") == [("bad", 2400)]


def test_dead_letters_of_many_small_transactions_take_bounded_memory(db, folder):
    stream = FileStream(db, folder, on_error="dead_letter").start()
    stream.pause()
    for _ in range(100):
        db.execute("INSERT INTO own (payload) VALUES (repeat('no JSON', 400000))")
    stream.resume()
    assert stream.events(90) == []
    assert stream.status()["dead_lettered"] == 100
    assert memory(stream.status()["relay_pid"], "VmHWM") < 220 * MEGABYTE
