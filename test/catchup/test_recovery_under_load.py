"""Where a new slot starts is exact, whatever transactions are running."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.machine import program, run_as_server
from harness.stalling import BRISK, slots
from harness.streams import FileStream, call, first_copies_by_key
from harness.waiting import wait_until

PROGRESS = ["outbox._requests", "outbox._scans", "outbox._progress"]


def emit(key, n):
    return f"outbox.emit('e', jsonb_build_object('n', {n}), key => '{key}'::text)"


def emit_in_savepoints(key, first, last):
    """Each event follows one that is rolled back."""
    return f"""
        DO $$ BEGIN FOR n IN {first}..{last} LOOP
            BEGIN PERFORM {emit(key, 0)}; RAISE 'no'; EXCEPTION WHEN raise_exception THEN END;
            BEGIN PERFORM {emit(key, "n")}; EXCEPTION WHEN raise_exception THEN END;
        END LOOP; END $$"""


def transaction(key, first):
    """The statements of one, and the number of events that it commits."""
    if key == "savepoints":  # more than a snapshot holds
        return [emit_in_savepoints(key, first, first + 69)], 70
    one = f"SELECT {emit(key, first)}"
    return {
        "plain": [one],
        "asynchronous": [f"BEGIN; SET LOCAL synchronous_commit = off; {one}; COMMIT"],
        "prepared": [f"BEGIN; {one}; PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'"],
        "slow": [f"BEGIN; {one}; SELECT pg_sleep(0.1); COMMIT"],
    }[key], 1


@contextmanager
def writing(db):
    """Yields the last number that each key has committed."""
    stop = threading.Event()
    committed = dict.fromkeys(["plain", "asynchronous", "prepared", "slow", "savepoints"], 0)

    def write(session, key):
        while not stop.wait(0.005):
            statements, events = transaction(key, committed[key] + 1)
            for statement in statements:
                session.execute(statement)
            committed[key] += events

    with ThreadPoolExecutor(len(committed)) as pool:
        writers = [pool.submit(write, db.connect(), key) for key in committed]
        try:
            yield committed
        finally:
            stop.set()
        for writer in writers:
            writer.result()


@pytest.mark.parametrize("epoch", [0, pytest.param(3, marks=pytest.mark.smoke)])
def test_invalidated_slots_lose_and_reorder_nothing(make_cluster, folder, epoch):
    cluster = make_cluster(BRISK)
    cluster.stop()
    run_as_server(program("pg_resetwal"), "--epoch", epoch, cluster.data)
    cluster.start()
    db = cluster.create_database()
    call(db, "create_event_type", "e", retention="0")
    stream = FileStream(db, folder).start()
    with writing(db) as committed:
        for vacuum in ["VACUUM", "VACUUM FREEZE"] * 2:
            stream.pause()
            db.execute(f"{vacuum} e_outbox")
            cluster.reload({"max_slot_wal_keep_size": "1MB"})

            def is_invalidated():
                db.execute("SELECT pg_switch_wal()")
                db.execute("CHECKPOINT")
                return db.value("SELECT wal_status = 'lost' FROM pg_replication_slots")

            wait_until(is_invalidated)
            cluster.reload({"max_slot_wal_keep_size": -1})
            stream.resume()
            stream.start()
    assert first_copies_by_key(stream.events()) == {
        key: list(range(1, n + 1)) for key, n in committed.items()
    }
    assert cluster.log().count("was invalidated; recovering") == 4
    wait_until(lambda: db.value("SELECT count(*) FROM e_outbox") == 0)
    assert len(slots(db)) == 1 and not cluster.crashes()


def test_a_slot_starts_beside_a_transaction_with_many_savepoints(db, folder):
    call(db, "create_event_type", "e")
    sessions = [db.connect() for _ in range(3)]

    # The server waits for one generation of transactions, then for the next, and starts during the third.
    sessions[0].execute(f"BEGIN; {emit_in_savepoints(0, 1, 350)}")
    stream = FileStream(db, folder)
    for number in (1, 2):
        waiting = "SELECT true FROM pg_locks WHERE transactionid = %s::xid8::xid AND NOT granted"
        xid = sessions[number - 1].value("SELECT pg_current_xact_id()::text")
        wait_until(lambda: db.value(waiting, [xid]))  # noqa: B023
        sessions[number].execute(f"BEGIN; {emit_in_savepoints(number, 1, 350)}")
        db.execute(f"SELECT {emit('between', number)}")
        sessions[number - 1].execute("COMMIT")
    db.wait_for_state("s", "streaming")
    sessions[2].execute("COMMIT")
    events = stream.events()
    assert first_copies_by_key(events) == {"between": [1, 2]} | {key: list(range(1, 351)) for key in "012"}
    assert len(events) == 2 + 3 * 350


def test_savepoints_elsewhere_do_not_cost_memory_for_each_partition(db, folder):
    db.execute("CREATE TABLE parted (id int, payload jsonb) PARTITION BY LIST (id); CREATE TABLE other ()")
    for n in range(200):
        db.execute(f"CREATE TABLE part_{n} PARTITION OF parted FOR VALUES IN ({n})")
    db.execute("""INSERT INTO parted VALUES (1, '{"n": 1}')""")
    call(db, "register_table", "parted", "later", append_only=True)
    stream = FileStream(db, folder, "{nothing}").start()
    importer = db.connect()
    importer.execute("""
        BEGIN; INSERT INTO parted VALUES (3, '{"n": 3}');
        DO $$ BEGIN FOR n IN 1..50000 LOOP
            BEGIN INSERT INTO other DEFAULT VALUES; EXCEPTION WHEN unique_violation THEN END;
        END LOOP; END $$""")
    db.execute("""INSERT INTO parted VALUES (2, '{"n": 2}')""")
    call(db, "alter_stream", "s", event_types="{later}")
    assert stream.numbers() == [1, 2]
    assert db.value("SELECT sum(pg_total_relation_size(t)) FROM unnest(%s::text[]) t", [PROGRESS]) < 1_000_000
    if "PG_OUTBOX_PRELOAD" not in os.environ:  # a sanitizer keeps freed memory
        status = Path(f"/proc/{stream.status()['relay_pid']}/status").read_text()
        assert int(status.split("VmHWM:")[1].split()[0]) < 100_000

    # The next relay reads the same boundaries, after the scheduler has looked for unused ones.
    stream.pause()
    importer.execute("COMMIT")
    db.execute("SELECT outbox._forget_boundaries()")
    stream.resume()
    assert stream.numbers() == [1, 2, 3]
    assert db.value("SELECT count(*) FROM outbox._long_boundaries") == 1
    call(db, "drop_stream", "s")
    db.execute("SELECT outbox._forget_boundaries()")
    assert db.value("SELECT count(*) FROM outbox._long_boundaries") == 0
