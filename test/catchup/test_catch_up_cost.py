"""What following partitions and catching up cost, counted in rows and locks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.streams import FileStream, call, emit_numbers, numbers
from harness.waiting import wait_until

ROWS_READ = """SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables
               WHERE schemaname = 'outbox'"""


def make_outbox(db, name, partitions):
    db.execute(f"CREATE TABLE {name} (id int, payload jsonb) PARTITION BY LIST (id)")
    for n in range(partitions):
        db.execute(f"CREATE TABLE {name}_{n} PARTITION OF {name} FOR VALUES IN ({n})")
    call(db, "register_table", name, name, append_only=True)


@pytest.mark.parametrize(
    "command",
    [
        "CREATE TABLE new PARTITION OF parted DEFAULT",
        "ALTER TABLE parted ATTACH PARTITION loose DEFAULT",
        "ALTER TABLE parted DETACH PARTITION parted_0",
        "DROP TABLE parted_0",
    ],
)
def test_a_partition_waits_for_no_migration_of_another_outbox(db, folder, command):
    make_outbox(db, "parted", 2)
    db.execute("CREATE TABLE loose (LIKE parted)")
    stream = FileStream(db, folder).start()
    with db.connect() as migration:
        migration.execute("BEGIN")
        call(migration, "create_event_type", "e")
        emit_numbers(migration, "e", 2, 2)
        db.execute(f"SET lock_timeout = '1ms'; {command}; RESET lock_timeout")
        db.execute("""INSERT INTO parted VALUES (1, '{"n": 1}')""")
        migration.execute("COMMIT")
    assert sorted(stream.numbers()) == [1, 2]


def test_a_partition_that_waits_for_a_new_stream_is_part_of_it(db, folder):
    make_outbox(db, "parted", 0)
    db.execute("""CREATE TABLE loose AS SELECT 1 AS id, jsonb '{"n": 1}' AS payload""")
    other = FileStream(db, folder, name="other").start()
    with db.connect() as migration, ThreadPoolExecutor(1) as pool:
        migration.execute("BEGIN")
        stream = FileStream(migration, folder, start="latest")
        attached = pool.submit(db.connect().execute, "ALTER TABLE parted ATTACH PARTITION loose DEFAULT")
        wait_until(lambda: db.value("SELECT true FROM pg_locks WHERE NOT granted"))
        migration.execute("COMMIT")
        attached.result()
        assert stream.numbers() == other.numbers() == [1]


def test_a_new_partition_costs_the_same_beside_many(db, folder):
    with db.connection.transaction():
        FileStream(db, folder)
        call(db, "pause_stream", "s")

    def rows_read(name):
        with db.connect() as session:
            session.execute(f"BEGIN; CREATE TABLE {name}_new PARTITION OF {name} DEFAULT")
            return session.value(ROWS_READ)

    make_outbox(db, "few", 2)
    make_outbox(db, "many", 2)
    beside_few = rows_read("few")
    for n in range(2, 40):
        db.execute(f"CREATE TABLE many_{n} PARTITION OF many FOR VALUES IN ({n})")
    assert rows_read("many") == beside_few


@pytest.mark.parametrize("is_cdc", [False, True])
def test_a_catch_up_into_a_slow_sink_does_not_sort_again_for_each_stall(db, receiver, is_cdc):
    # The relay's window holds about 250 of these rows.
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int, filler text) WITH (autovacuum_enabled = off);
        INSERT INTO t SELECT n, n, repeat('x', 16384) FROM generate_series(1, 1000) n;
        SELECT pg_stat_force_next_flush()""")
    if is_cdc:
        call(db, "register_cdc", "t", "t")
    else:
        call(db, "register_table", "t", payload_column=None)
    scans = "SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 't'"
    before = db.value(scans)

    # No request is answered from the time that one has this row, until the test sets the event.
    stalls = {1: threading.Event(), 400: threading.Event()}
    reached = set()

    def stall(request):
        reached.update(stalls.keys() & numbers(request.json()))
        for n in sorted(reached):
            stalls[n].wait(30)

    receiver.rule = stall
    call(db, "create_sink", "s", "http", {"url": receiver.url, "batch": True})
    call(db, "create_stream", "s", "s", "{*}", options={"batch_size": 50})
    has_ended_pass = "SELECT xact_start IS NULL FROM pg_stat_activity WHERE pid = %s"
    for n, end in stalls.items():
        wait_until(lambda: n in reached)  # noqa: B023
        relay = db.status("s")["relay_pid"]
        wait_until(lambda: db.value(has_ended_pass, [relay]))  # noqa: B023
        # Each stall ends a pass of its own.
        assert (db.value("SELECT rows_scanned FROM outbox._stream_states") > 0) == (n > 1)
        if is_cdc and n == 1:
            db.execute("UPDATE t SET n = n WHERE id = 390")
        end.set()
    db.wait_for_delivery("s")
    db.execute("SELECT pg_terminate_backend(%s, 10000)", [relay])

    sent = numbers([event for request in receiver.accepted for event in request.json()])
    assert sorted(sent) == list(range(1, 1001))
    # The rows of a CDC table that have changed meanwhile are looked for once, at the end.
    assert db.value(scans) - before == (2 if is_cdc else 1)
