"""An event is sent although its row is deleted before a catch-up reads it."""

import os
from contextlib import contextmanager

import pytest
from psycopg import errors

from harness.stalling import wait_for_error
from harness.streams import FileStream, await_horizons, call, emit_numbers, payloads, refusal
from harness.waiting import wait_until
from harness.web import Reply


@pytest.fixture(scope="module")
def cluster(brisk_cluster):
    return brisk_cluster


@pytest.fixture
def db(db):
    db.execute("""
        CREATE TABLE mail (id int, payload jsonb, spare int) PARTITION BY RANGE (id);
        CREATE TABLE early_mail PARTITION OF mail FOR VALUES FROM (0) TO (100)""")
    return db


def write(db, *numbers):
    for n in numbers:
        db.execute("INSERT INTO mail VALUES (%(n)s, jsonb_build_object('n', %(n)s))", {"n": n})


def write_and_delete(db, n):
    with db.connection.transaction():
        write(db, n)
        db.execute("DELETE FROM mail WHERE id = %s", [n])


def copies(db):
    return db.value("SELECT count(*) FROM outbox._deleted_rows")


@contextmanager
def stream_without_slot(db, folder, **settings):
    """A new slot waits for a transaction that has written."""
    with db.connect() as blocker:
        blocker.execute("BEGIN; SELECT pg_current_xact_id()")
        stream = FileStream(db, folder, **settings)
        wait_for_error(db, "s", "creating the replication slot")
        yield stream


@pytest.mark.smoke
@pytest.mark.parametrize("start", ["initial", "latest"])
def test_rows_deleted_before_the_slot_exists_arrive_in_order(db, folder, start):
    call(db, "register_table", "mail")
    write_and_delete(db, 0)
    with stream_without_slot(db, folder, start=start) as stream:
        write_and_delete(db, 1)
        write(db, 2, 3)
        write_and_delete(db, 4)
        db.execute("DELETE FROM mail WHERE id = 2")
        db.execute("VACUUM mail")
    assert stream.numbers() == [1, 2, 3, 4]

    write_and_delete(db, 5)
    assert stream.numbers() == [1, 2, 3, 4, 5]
    wait_until(lambda: copies(db) == 0)
    write_and_delete(db, 6)
    assert (copies(db), stream.numbers()[-1]) == (0, 6)


def test_row_deleted_between_the_slot_and_its_catch_up_arrives(db, folder):
    call(db, "register_table", "mail")
    write(db, 1, 2)
    with db.connect() as deleter:
        with stream_without_slot(db, folder) as stream:
            deleter.execute("BEGIN; SELECT pg_current_xact_id()")
            db.execute("DELETE FROM mail WHERE id = 2")
            deleter.execute("DELETE FROM mail WHERE id = 1")
        deleter.execute("COMMIT")
    assert stream.numbers() == [1, 2]


@pytest.mark.parametrize("ending", ["COMMIT", "PREPARE TRANSACTION 'p'"])
@pytest.mark.parametrize("isolation", ["READ COMMITTED", "SERIALIZABLE"])
def test_transaction_that_is_open_when_the_stream_comes_loses_nothing(db, folder, isolation, ending):
    call(db, "register_table", "mail")
    db.execute("CREATE ROLE clerk LOGIN; GRANT SELECT, INSERT, DELETE ON mail TO clerk")
    with db.connect("clerk") as writer:
        writer.execute(f"BEGIN ISOLATION LEVEL {isolation}")
        write_and_delete(writer, 1)
        writer.execute("SAVEPOINT s")
        write_and_delete(writer, 2)
        writer.execute("ROLLBACK TO s")
        stream = FileStream(db, folder)
        write_and_delete(writer, 3)
        writer.execute("SET TRANSACTION READ ONLY")
        writer.execute(ending)
    if ending != "COMMIT":
        db.execute("COMMIT PREPARED 'p'")
    assert stream.numbers() == [1, 3]


def test_rows_cleared_out_before_create_stream_are_not_sent(db, folder):
    call(db, "register_table", "mail")
    write(db, 1, 2)
    with db.connection.transaction():
        db.execute("DELETE FROM mail WHERE id = 1")
        stream = FileStream(db, folder)
        write_and_delete(db, 3)
    assert stream.numbers() == [2, 3]


def test_delete_that_is_rolled_back_repeats_nothing(db, folder):
    call(db, "register_table", "mail")
    with stream_without_slot(db, folder) as stream:
        write(db, 1)
        db.execute("BEGIN; SAVEPOINT s; DELETE FROM mail; ROLLBACK TO s; COMMIT")
    assert stream.numbers() == [1]


def test_copy_outlasts_toast_schema_changes_and_a_crash(db, folder):
    call(db, "register_table", "mail", order_column="id")
    text = os.urandom(100_000).hex()
    with db.connection.transaction():
        stream = FileStream(db, folder)
        call(db, "pause_stream", "s")
    db.execute("CREATE TABLE late_mail PARTITION OF mail DEFAULT")
    db.execute("INSERT INTO mail VALUES (100, to_jsonb(%s::text))", [text])
    db.execute("SET session_replication_role = replica; DELETE FROM mail; RESET session_replication_role")
    assert "deleted rows" in refusal(db, "ALTER TABLE mail ALTER spare TYPE text")
    for statement in ("DROP TABLE late_mail", "DROP TABLE mail", "SELECT outbox.drop_stream('s')"):
        assert "wait_for_delivery" in refusal(db, statement)
    db.execute("ALTER TABLE mail DROP spare, ADD note float DEFAULT random()")
    db.execute("VACUUM FULL mail")
    db.cluster.restart("immediate")
    stream.resume()
    assert payloads(stream.events()) == [text]


@pytest.mark.parametrize(
    ("operations", "expected"),
    [
        ("{insert,delete}", [("delete", 1), ("create", 2), ("delete", 2), ("create", 2)]),
        ("{delete}", [("delete", 1), ("delete", 2)]),
    ],
)
def test_delete_is_an_event_where_the_table_has_those(db, folder, operations, expected):
    db.execute("ALTER TABLE early_mail REPLICA IDENTITY FULL")
    call(db, "register_table", "mail", "{op}", operations=operations)
    write(db, 1)
    with stream_without_slot(db, folder, start="latest") as stream:
        db.execute("DELETE FROM mail")
        with db.connection.transaction():
            write(db, 2)
            db.execute("DELETE FROM mail")
            write(db, 2)
    assert [(event["type"][:6], event["data"]["n"]) for event in stream.events()] == expected


@pytest.mark.parametrize("given_up", [False, True])
def test_undelivered_row_that_is_deleted_survives_a_lost_slot(db, folder, given_up):
    call(db, "create_event_type", "e")
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    await_horizons(db, "s", "e_outbox")
    stream.pause()
    emit_numbers(db, "e", 2, 4)
    db.execute(f"SET outbox.allow_data_loss = {given_up}; DELETE FROM e_outbox WHERE payload ->> 'n' <> '3'")
    stream.drop_slot()
    later = FileStream(db, folder, name="later")
    stream.resume()
    assert stream.numbers() == ([1, 3] if given_up else [1, 2, 3, 4])
    assert later.numbers() == [3]


def test_copies_are_hidden_from_readers_of_all_data_and_go_with_their_stream(db, folder):
    call(db, "register_table", "mail")
    db.execute("CREATE ROLE auditor LOGIN IN ROLE pg_read_all_data")
    with stream_without_slot(db, folder):
        db.execute("INSERT INTO mail SELECT 1, '{}' FROM generate_series(1, 20000); DELETE FROM mail")
        assert (copies(db), copies(db.connect("auditor"))) == (20000, 0)
        call(db, "drop_stream", "s", force=True)
    wait_until(lambda: copies(db) == 0)


def test_copies_that_were_given_up_for_a_new_type_are_never_read(db, folder):
    call(db, "register_table", "mail")
    with stream_without_slot(db, folder) as stream:
        db.execute("""INSERT INTO mail VALUES (1, '{"n": 1}', 2000000000); DELETE FROM mail""")
        db.execute("SET outbox.allow_data_loss = on; ALTER TABLE mail ALTER spare TYPE text")
        db.execute("RESET outbox.allow_data_loss; ALTER TABLE mail DROP spare")
        assert copies(db) == 0
        write_and_delete(db, 2)
    assert stream.numbers() == [2]


def test_copy_keeps_the_default_of_a_column_that_came_after_its_row(db, folder):
    write(db, 1)
    db.execute("ALTER TABLE mail ADD kind varchar(9) DEFAULT 'letter'")
    call(db, "register_table", "mail", type_column="kind")
    with stream_without_slot(db, folder) as stream:
        db.execute("DELETE FROM mail; ALTER TABLE mail ALTER kind TYPE text")
        db.execute("VACUUM FULL mail")
    assert [event["type"] for event in stream.events()] == ["letter"]


def test_row_that_a_rewrite_moves_to_the_location_of_a_deleted_one_is_told_apart(db, receiver):
    db.execute("""
        INSERT INTO mail SELECT n, jsonb_build_object('n', n) FROM generate_series(1, 2) n;
        SELECT outbox.register_table('mail', key_column => 'id')""")
    call(db, "create_sink", "s", "http", {"url": receiver.url})
    receiver.rule = lambda request: Reply(422) if request.json()["data"]["n"] == 1 else None
    with db.connection.transaction():
        call(db, "create_stream", "s", "s", "{*}")
        call(db, "pause_stream", "s")
    db.execute("DELETE FROM mail WHERE id = 1")
    db.execute("VACUUM FULL mail")
    call(db, "resume_stream", "s")
    wait_until(lambda: db.status("s")["delivered"] == 1 and db.status("s")["state"] == "blocked")
    call(db, "pause_stream", "s")
    wait_until(lambda: db.status("s")["relay_pid"] is None)
    receiver.rule = None
    call(db, "resume_stream", "s")
    db.wait_for_delivery("s")
    assert [request.json()["data"]["n"] for request in receiver.accepted] == [2, 1]


@pytest.mark.parametrize(
    "command",
    [
        "ALTER TABLE mail DISABLE TRIGGER USER",
        "ALTER TABLE early_mail DISABLE TRIGGER ALL",
        'DROP TRIGGER "!outbox::keep_deleted" ON mail',
    ],
)
def test_trigger_stays_while_a_stream_relies_on_it(db, folder, command):
    call(db, "register_table", "mail", append_only=True)
    FileStream(db, folder).start()
    assert "allow_data_loss" in refusal(db, command)
    db.execute(f"SET outbox.allow_data_loss = on; {command}")


def test_without_a_stream_the_trigger_can_be_disabled_but_stays_for_dumps(db):
    call(db, "register_table", "mail", append_only=True)
    db.execute("ALTER TABLE mail DISABLE TRIGGER USER; ALTER TABLE early_mail DISABLE TRIGGER ALL")
    with pytest.raises(errors.DependentObjectsStillExist, match="a dump restores"):
        db.execute('DROP TRIGGER "!outbox::keep_deleted" ON mail')


def test_transaction_may_delete_and_then_drop_the_extension(db):
    call(db, "register_table", "mail")
    write(db, 1)
    db.execute("BEGIN; DELETE FROM mail; DROP EXTENSION pg_outbox CASCADE; COMMIT")
    assert db.value("SELECT to_regnamespace('outbox')") is None
