"""start => 'slot:NAME', with a slot that the test itself moves."""

from contextlib import contextmanager

import psycopg
import pytest
from psycopg import errors

from harness.cluster import server_version
from harness.races import held_at
from harness.streams import FileStream, call
from harness.waiting import wait_until

TABLE = "CREATE TABLE {} (id serial PRIMARY KEY, payload jsonb, at timestamptz DEFAULT now())"


def write(db, *numbers, table="o"):
    for n in numbers:
        db.execute(f"INSERT INTO {table} (payload) VALUES (jsonb_build_object('n', {n}))")


def create_slot(db):
    db.execute("SELECT pg_create_logical_replication_slot('old', 'test_decoding')")


def consume(db):
    db.execute("SELECT pg_logical_slot_get_changes('old', NULL, NULL)")


def position(db):
    return db.value("SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = 'old'")


@contextmanager
def consumer(db):
    """Holds the slot, and confirms nothing."""
    with psycopg.connect(db.dsn, replication="database", autocommit=True) as connection:
        connection.pgconn.send_query(b"START_REPLICATION SLOT old LOGICAL 0/0")
        wait_until(lambda: db.value("SELECT active FROM pg_replication_slots WHERE slot_name = 'old'"))
        yield
        connection.close()
    wait_until(lambda: not db.value("SELECT active FROM pg_replication_slots WHERE slot_name = 'old'"))


def prepare(db, **registration):
    """The other consumer has delivered event 1, and not event 2."""
    db.execute(TABLE.format("o"))
    create_slot(db)
    call(db, "register_table", "o", "e", **registration)
    write(db, 1)
    consume(db)
    write(db, 2)


def paused_takeover(db, folder):
    with db.connection.transaction():
        stream = FileStream(db, folder, start="slot:old")
        call(db, "pause_stream", "s")
    return stream


@pytest.mark.smoke
def test_the_stream_starts_where_the_slot_stands(db, folder):
    prepare(db)
    open_across = db.connect()
    open_across.execute("BEGIN")
    write(open_across, 5)
    write(db, 3)
    db.execute("DELETE FROM o")
    before = position(db)

    stream = FileStream(db, folder, start="slot:old")
    assert "pg_drop_replication_slot('old')" in db.notices[-1]
    write(db, 4)
    assert stream.numbers() == [2, 3, 4]
    open_across.execute("COMMIT")
    assert stream.numbers() == [2, 3, 4, 5]
    assert position(db) == before
    if server_version() >= 17:
        assert db.value("SELECT failover FROM pg_replication_slots WHERE plugin = 'pg_outbox'")

    # The old slot is needed neither by a restart, nor by a repeated migration, nor by a later table.
    db.execute("SELECT pg_drop_replication_slot('old')")
    stream.pause()
    call(db, "create_stream", "s", "s", "{*}", start="slot:old")
    db.execute(TABLE.format("later"))
    write(db, -1, table="later")
    call(db, "register_table", "later", "e")
    write(db, 6, table="later")
    stream.resume()
    assert stream.numbers() == [2, 3, 4, 5, 6]


def test_a_slot_from_before_the_registration_is_refused(db, folder):
    def assert_refused(message="before the registration of public.o"):
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match=message), db.connection.transaction():
            FileStream(db, folder, start="slot:old")

    db.execute(TABLE.format("o"))
    create_slot(db)
    write(db, 1)
    assert_refused("carries no outbox")
    call(db, "register_table", "o", "former")
    assert_refused()
    consume(db)
    call(db, "alter_table", "o", "e")
    assert_refused()

    # The slot passes the registration, but not its commit and the row written before it.
    with db.connect() as migration, migration.connection.transaction():
        write(migration, 2)
        call(migration, "alter_table", "o", key_column="id")
        db.execute("CREATE TABLE unrelated ()")
        consume(db)
    assert_refused()

    for _ in range(2):
        db.execute("CHECKPOINT")
        consume(db)
    write(db, 3)
    assert FileStream(db, folder, start="slot:old").numbers() == [3]


def test_slots_and_roles_that_will_not_do(db, folder):
    prepare(db)
    call(db, "create_sink", "s", "file", {"path": str(folder / "s")})

    def assert_refused(error, message, slot, session=db):
        with pytest.raises(error, match=message):
            call(session, "create_stream", "s", "s", "{*}", start=f"slot:{slot}")

    assert_refused(errors.UndefinedObject, "does not exist", "o'ld")
    with consumer(db):
        assert_refused(errors.ObjectInUse, "is in use by process", "old")
    with db.cluster.database() as other:
        other.execute("SELECT pg_create_physical_replication_slot('physical', temporary => true)")
        other.execute("SELECT pg_create_logical_replication_slot('other', 'pgoutput', temporary => true)")
        assert_refused(errors.ObjectNotInPrerequisiteState, "is a physical slot", "physical")
        assert_refused(errors.ObjectNotInPrerequisiteState, 'belongs to database "postgres"', "other")

    db.execute("CREATE ROLE app LOGIN; GRANT SELECT ON o TO app")
    db.execute("SELECT outbox.grant_admin('app'), outbox.grant_sink('s', 'app')")
    app = db.connect("app")
    assert_refused(errors.InsufficientPrivilege, "take over a replication slot", "old", app)
    db.execute("ALTER ROLE app REPLICATION")
    call(app, "create_stream", "s", "s", "{*}", start="slot:old")
    db.wait_for_delivery("s")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="has already begun"):
        call(app, "alter_stream", "s", start="slot:another")


def test_the_relay_waits_for_a_consumer_that_came_back(db, folder):
    prepare(db)
    stream = paused_takeover(db, folder)
    with consumer(db):
        stream.resume()
        wait_until(lambda: 'slot "old" to stop' in (stream.status()["last_error"] or ""))
    assert stream.numbers() == [2]


def test_the_stream_stops_if_the_slot_no_longer_fits(db, folder):
    prepare(db)
    stream = paused_takeover(db, folder)
    db.execute(TABLE.format("late"))
    call(db, "register_table", "late", "e")
    stream.resume()
    assert "before the registration of public.late" in db.wait_for_state("s", "stopped")["last_error"]

    db.execute("SELECT pg_drop_replication_slot('old')")
    stream.resume()
    assert 'slot "old" does not exist' in db.wait_for_state("s", "stopped")["last_error"]

    call(db, "alter_stream", "s", start="initial")
    stream.resume()
    assert stream.numbers() == [1, 2]


def test_horizons_cover_only_what_the_other_consumer_had(db, folder):
    prepare(db, append_only=True, time_column="at", retention="1 ms")
    for _ in range(2):
        db.execute("CHECKPOINT")
        consume(db)
    write(db, 3)
    with db.connection.transaction():
        # Its sink cannot write yet.
        stream = FileStream(db, folder / "later", start="slot:old")
        assert db.column("SELECT horizon::text FROM outbox._coverage") == ["0"]
    wait_until(lambda: db.value("SELECT horizon > '0' FROM outbox._coverage"))
    db.execute("SET LOCAL search_path = ''; SELECT outbox._purge('public.o'::regclass, NULL)")
    assert db.column("SELECT payload -> 'n' FROM o") == [3]

    stream.drop_slot()
    call(db, "alter_sink", "s", options={"path": str(folder / "s.jsonl")})
    stream.path = folder / "s.jsonl"
    stream.resume()
    assert stream.numbers() == [3]


def test_a_crash_before_the_copy_counts_and_an_invalidated_slot(make_cluster, folder):
    cluster = make_cluster()
    db = cluster.create_database()
    prepare(db)
    stream = paused_takeover(db, folder)
    with held_at(db, "slot-copied") as point:
        stream.resume()
        point.wait()
        assert db.value("SELECT count(*) FROM pg_replication_slots") == 2
        cluster.stop("immediate")
    cluster.start()
    write(db, 3)
    assert stream.numbers() == [2, 3]

    stream.pause()
    cluster.reload({"max_slot_wal_keep_size": 0})

    def is_lost():
        db.execute("SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()")
        db.execute("CHECKPOINT")
        return db.value("SELECT wal_status = 'lost' FROM pg_replication_slots WHERE slot_name = 'old'")

    wait_until(is_lost)
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match='slot "old" was invalidated'):
        FileStream(db, folder, name="another", start="slot:old")


@pytest.mark.parametrize("register", ["register_cdc('parts', 'parts')", "register_table('parts')"])
def test_a_partition_attached_before_the_copy_is_sent(db, folder, register):
    db.execute(TABLE.format("parts") + " PARTITION BY LIST (id)")
    db.execute("CREATE TABLE part (LIKE parts INCLUDING ALL)")
    write(db, 1, table="part")
    db.execute(f"SELECT outbox.{register}")
    db.execute("SELECT pg_create_logical_replication_slot('older', 'test_decoding')")
    db.execute("BEGIN")
    stream = FileStream(db, folder, "{parts}", start="slot:older")
    db.execute("ALTER TABLE parts ATTACH PARTITION part DEFAULT; COMMIT")
    assert [event["data"].get("payload", event["data"]) for event in stream.events()] == [{"n": 1}]
