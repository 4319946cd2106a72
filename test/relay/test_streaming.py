"""From a commit to the sink, and where a stream starts."""

import psycopg
import pytest

from harness.streams import FileStream, call, emit_numbers, numbers, payloads
from harness.waiting import wait_until


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e")
    return db


@pytest.mark.smoke
def test_captured_changes_arrive_as_cloudevents(db, folder):
    db.execute("CREATE TABLE orders (id int PRIMARY KEY, total numeric)")
    call(db, "capture", "orders", "order.{op}")
    stream = FileStream(db, folder, "{order.*}").start()
    db.execute("INSERT INTO orders VALUES (7, 1.5)")
    db.execute("UPDATE orders SET total = 2")
    emit_numbers(db, "e", 1, 1)
    db.execute("DELETE FROM orders")

    events = stream.events()
    assert [(e["type"], e["op"], e["partitionkey"], e["data"]) for e in events] == [
        ("order.created", "create", "7", {"id": 7, "total": 1.5}),
        ("order.updated", "update", "7", {"id": 7, "total": 2}),
        ("order.deleted", "delete", "7", {"id": 7, "total": 2}),
    ]
    assert [e["id"] for e in events] == db.column(
        f"SELECT id::text FROM {db.value('SELECT outbox FROM outbox.captures')} ORDER BY seq"
    )
    assert [e["sequence"] for e in events] == sorted({e["sequence"] for e in events})
    status = stream.status()
    assert (status["state"], status["delivered"], status["last_error"]) == ("streaming", 3, None)


@pytest.mark.smoke
def test_initial_sends_existing_rows_merged_across_tables(db, folder):
    call(db, "create_event_type", "f")
    for n in range(1, 21):
        emit_numbers(db, "ef"[n % 2], n, n)
    stream = FileStream(db, folder)
    emit_numbers(db, "e", 21, 21)
    assert stream.numbers() == list(range(1, 22))


def test_latest_sends_exactly_what_commits_after_the_call(db, folder):
    early, subtransaction = db.connect(), db.connect()
    early.execute("BEGIN")
    emit_numbers(early, "e", 1, 1)
    subtransaction.execute("BEGIN; SAVEPOINT s")
    emit_numbers(subtransaction, "e", 2, 2)
    emit_numbers(db, "e", 0, 0)

    db.execute("BEGIN")
    emit_numbers(db, "e", 3, 3)
    stream = FileStream(db, folder, start="latest")
    db.execute("COMMIT")
    early.execute("COMMIT")
    subtransaction.execute("COMMIT")
    assert sorted(stream.numbers()) == [1, 2, 3]


def test_no_gap_and_no_repeat_while_the_slot_waits_for_a_writer(db, folder):
    writer = db.connect()
    writer.execute("BEGIN")
    emit_numbers(writer, "e", 1, 1)
    stream = FileStream(db, folder, start="latest")
    wait_until(lambda: "waits for running write transactions" in (stream.status()["last_error"] or ""))
    emit_numbers(db, "e", 2, 2)
    late = db.connect()
    late.execute("BEGIN; SAVEPOINT s")
    emit_numbers(late, "e", 3, 3)
    writer.execute("COMMIT")
    emit_numbers(db, "e", 4, 4)
    late.execute("COMMIT")
    assert sorted(stream.numbers()) == [1, 2, 3, 4]


def test_an_outbox_created_later_joins_without_a_restart(db, folder):
    stream = FileStream(db, folder).start()
    relay = stream.status()["relay_pid"]
    db.execute("BEGIN")
    call(db, "create_event_type", "late")
    emit_numbers(db, "late", 1, 2)
    db.execute("COMMIT")
    emit_numbers(db, "late", 3, 3)
    assert stream.numbers() == [1, 2, 3]
    assert stream.status()["relay_pid"] == relay


@pytest.mark.parametrize(("start", "expected"), [("initial", [1, 2, 3, 4, 5]), ("latest", [2, 3, 4, 5])])
@pytest.mark.parametrize("paused", [False, True])
def test_a_table_registered_later_starts_the_same_way(db, folder, start, expected, paused):
    db.execute("CREATE TABLE own (id serial, payload jsonb)")
    insert = "INSERT INTO own (payload) VALUES (jsonb_build_object('n', %s))"
    db.execute(insert, [1])
    stream = FileStream(db, folder, start=start).start()
    if paused:
        stream.pause()
    db.execute("BEGIN")
    db.execute(insert, [2])
    call(db, "register_table", "own", "own")
    db.execute(insert, [3])
    db.execute("COMMIT")
    db.execute("BEGIN")
    db.execute(insert, [4])
    db.execute("DELETE FROM own WHERE id = 4; COMMIT")
    db.execute(insert, [5])
    stream.resume()
    assert stream.numbers() == expected


@pytest.mark.parametrize(("start", "expected"), [("initial", [1, 2, 3, 4]), ("latest", [3, 4])])
def test_wider_patterns_send_each_event_once(db, folder, start, expected):
    stream = FileStream(db, folder, "{other}", start=start).start()
    emit_numbers(db, "e", 1, 1)
    stream.start().pause()
    emit_numbers(db, "e", 2, 2)
    call(db, "alter_stream", "s", event_types=["*"])
    emit_numbers(db, "e", 3, 3)
    stream.resume()
    emit_numbers(db, "e", 4, 4)
    assert stream.numbers() == expected


def test_partitions_that_are_created_attached_and_detached(db, folder):
    db.execute("""
        CREATE TABLE parted (id int, payload jsonb) PARTITION BY RANGE (id);
        CREATE TABLE loaded (gone int, payload jsonb, id int);
        ALTER TABLE loaded DROP gone;
        INSERT INTO loaded (id, payload) VALUES (11, '{"n": 11}')""")
    call(db, "register_table", "parted", "parted")
    stream = FileStream(db, folder, start="latest").start()
    insert = "INSERT INTO parted VALUES (%(n)s, jsonb_build_object('n', %(n)s))"

    db.execute("CREATE TABLE fresh PARTITION OF parted FOR VALUES FROM (0) TO (10)")
    db.execute(insert, {"n": 1})
    assert stream.numbers() == [1]
    db.execute("ALTER TABLE parted ATTACH PARTITION loaded FOR VALUES FROM (10) TO (20)")
    db.execute(insert, {"n": 12})
    assert stream.numbers() == [1, 11, 12]

    stream.pause()
    db.execute(insert, {"n": 2})
    db.execute("ALTER TABLE parted DETACH PARTITION fresh")
    db.execute("""INSERT INTO fresh VALUES (3, '{"n": 3}')""")
    stream.resume()
    assert stream.numbers() == [1, 11, 12, 2]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [({"order_column": "rank"}, [3, 1, 2]), ({"time_column": "at"}, [2, 3, 1]), ({}, [1, 2, 3])],
)
def test_catch_up_order_of_a_registered_table(db, folder, columns, expected):
    db.execute("""
        CREATE TABLE own (id int, rank text, at timestamptz, payload jsonb);
        INSERT INTO own VALUES (1, 'b', '2020-01-03', '{"n": 1}'), (2, NULL, '2020-01-01', '{"n": 2}'),
                               (3, 'a', '2020-01-02', '{"n": 3}')""")
    call(db, "register_table", "own", "own", **columns)
    assert FileStream(db, folder).numbers() == expected


def test_settings_apply_to_the_backlog_and_repeat_nothing(db, folder):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    stream.start().pause()
    assert stream.status()["state"] == "paused"
    slot = stream.status()["slot_name"]
    assert db.value("SELECT active FROM pg_replication_slots WHERE slot_name = %s", [slot]) is False

    emit_numbers(db, "e", 2, 3)
    assert db.value("SELECT outbox.wait_for_delivery('s', '50ms')") is False
    call(db, "alter_stream", "s", format="payload", filter="$.payload.n != 2")
    moved = folder / "moved.jsonl"
    call(db, "alter_sink", "s", {"path": str(moved)})
    stream.resume()
    assert stream.numbers() == [1]
    stream.path = moved
    assert stream.written() == [{"n": 3}]
    assert (stream.status()["delivered"], stream.status()["filtered"]) == (2, 1)


def test_an_event_right_after_a_change_goes_by_the_new_settings(db, folder):
    stream = FileStream(db, folder).start()
    for n in range(5):
        call(db, "alter_stream", "s", options={"source": f"/{n}"})
        emit_numbers(db, "e", n, n)
        stream.start()
    assert [event["source"] for event in stream.written()] == [f"/{n}" for n in range(5)]


def test_streams_in_two_databases(cluster, db, folder):
    other = cluster.create_database()
    try:
        call(other, "create_event_type", "e")
        first, second = FileStream(db, folder, name="a"), FileStream(other, folder, name="b")
        emit_numbers(db, "e", 1, 1)
        emit_numbers(other, "e", 2, 2)
        assert (first.numbers(), second.numbers()) == ([1], [2])
    finally:
        other.drop()


def test_asynchronous_commits_are_delivered(db, folder):
    stream = FileStream(db, folder).start()
    db.execute("SET synchronous_commit = off")
    emit_numbers(db, "e", 1, 1)
    wait_until(lambda: numbers(stream.written()) == [1])


def test_rewrites_between_transactions_corrupt_nothing(db, folder):
    db.execute("CREATE TABLE own (spare int, id serial, payload text)")
    call(db, "register_table", "own", "own")
    stream = FileStream(db, folder, on_error="dead_letter").start()
    stream.pause()
    changes = [
        "ALTER TABLE own DROP spare",
        "VACUUM FULL outbox._dead_letters, outbox._stream_states, outbox._outboxes, pg_class",
        "ALTER TABLE own ALTER id TYPE bigint",
        "ALTER TABLE own RENAME payload TO body",
    ]
    for n, change in enumerate(changes):
        db.execute(change)
        db.execute(f"""INSERT INTO own VALUES (DEFAULT, '{{"n": {n}}}'), (DEFAULT, 'bad')""")
        call(db, "create_event_type", f"reload{n}")
    stream.resume()
    assert stream.numbers() == [0, 1, 2, 3]
    assert db.column("SELECT id FROM outbox.dead_letters") == ["2", "4", "6", "8"]


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_text_is_utf8_whatever_the_encoding(cluster, folder, encoding):
    db = cluster.create_database(encoding=encoding)
    try:
        call(db, "create_event_type", "e")
        call(db, "emit", "e", {"n": 0})
        db.execute("""SELECT outbox.emit('e', '{"é": "ü"}', key => 'ß'::text)""")
        stream = FileStream(db, folder, filter='$.key == "ß"').start()
        db.execute("""SELECT outbox.emit('e', '{"é": "ü"}', key => 'ß'::text)""")
        assert payloads(stream.events()) == [{"é": "ü"}] * 2
        assert [event["partitionkey"] for event in stream.written()] == ["ß"] * 2

        # A fresh relay redrives before any transaction of its own has converted anything.
        call(db, "alter_stream", "s", filter="$.key.abs() > 1", on_error="dead_letter")
        db.execute("""SELECT outbox.emit('e', '"à"', key => 'ß'::text)""")
        assert len(stream.events()) == 2
        call(db, "alter_stream", "s", filter='$.key != "x"')
        call(db, "redrive", "s")
        assert payloads(stream.events())[2:] == ["à"]
    finally:
        db.drop()


@pytest.mark.parametrize("paused", [False, True])
def test_gaining_a_type_of_a_carried_outbox_sends_its_rows_once(db, folder, paused):
    db.execute("CREATE TABLE things (id int PRIMARY KEY, n int)")
    call(db, "capture", "things", "thing.{op}")
    stream = FileStream(db, folder, "{thing.created}").start()
    db.execute("INSERT INTO things VALUES (1, 1); UPDATE things SET n = 2")
    assert stream.numbers() == [1]
    if paused:
        stream.pause()
    db.execute("UPDATE things SET n = 3")
    call(db, "alter_stream", "s", event_types=["thing.*"])
    db.execute("UPDATE things SET n = 4; INSERT INTO things VALUES (2, 5)")
    stream.resume()
    assert stream.numbers() == [1, 2, 3, 4, 5]


def test_the_schema_cannot_be_renamed(db):
    with pytest.raises(psycopg.errors.DependentObjectsStillExist, match="cannot rename schema"):
        db.execute("ALTER SCHEMA outbox RENAME TO other")


def test_a_partition_follows_the_name_of_its_outbox(db, folder):
    db.execute("CREATE TABLE old (id serial, payload json) PARTITION BY RANGE (id)")
    db.execute("CREATE TABLE part PARTITION OF old DEFAULT")
    call(db, "register_table", "old")
    stream = FileStream(db, folder).start()
    db.execute("INSERT INTO old (payload) VALUES ('1')")
    db.execute("ALTER TABLE old RENAME TO new")
    db.execute("INSERT INTO new (payload) VALUES ('2')")
    assert [event["source"].rpartition("/")[2] for event in stream.events()] == ["old", "new"]


def test_a_table_made_while_the_slot_finds_its_start_is_decoded(make_cluster, folder):
    cluster = make_cluster()
    db = cluster.create_database()
    db.execute("CREATE TABLE other (n int)")
    first, second = db.connect(), db.connect()
    first.execute("BEGIN; INSERT INTO other VALUES (1)")
    stream = FileStream(db, folder)
    cluster.wait_for_log("found initial starting point")
    second.execute("BEGIN; INSERT INTO other VALUES (2)")
    call(db, "create_event_type", "late")
    first.execute("COMMIT")
    cluster.wait_for_log("found initial consistent point")
    # Decoding takes its first snapshot here, and keeps it until a catalog changes.
    db.execute("INSERT INTO other VALUES (3)")
    second.execute("COMMIT")
    stream.start()
    emit_numbers(db, "late", 1, 1)
    assert stream.numbers() == [1]
    # A restart gets past this only if the slot has moved on.
    assert "cannot run" not in cluster.log()
