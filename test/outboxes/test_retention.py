"""Retention deletes only what is expired and delivered, and replay sends what it has kept."""

import psycopg
import pytest

from harness.streams import FileStream, call, emit_numbers, refusal
from harness.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(brisk_cluster):
    return brisk_cluster


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e", retention="0")
    return db


def rows(db, table="e_outbox"):
    return db.column(f"SELECT (payload ->> 'n')::int FROM {table} ORDER BY 1")


def let_retention_pass(db):
    """Return once retention has twice emptied an outbox of its own, and so has visited every other."""
    call(db, "create_event_type", "canary", retention="0", purge_uncovered=True)
    for _ in range(2):
        emit_numbers(db, "canary", 0, 0)
        wait_until(lambda: not rows(db, "canary_outbox"))


@pytest.mark.smoke
def test_delivered_rows_go_once_expired(db, folder):
    call(db, "alter_event_type", "e", retention="1 hour")
    stream = FileStream(db, folder, "{e}")
    db.execute("""
        INSERT INTO e_outbox (occurred_at, payload)
        SELECT now() - interval '2 hours', json_build_object('n', n) FROM generate_series(1, 2500) n""")
    emit_numbers(db, "e", 2501, 2501)
    wait_until(lambda: rows(db) == [2501])
    assert stream.numbers() == list(range(1, 2502))


def test_the_slowest_stream_decides(db, folder):
    quick, slow = FileStream(db, folder, "{e}", name="quick"), FileStream(db, folder, "{e}", name="slow")
    slow.start().pause()
    emit_numbers(db, "e", 1, 3)
    assert quick.numbers() == [1, 2, 3]
    let_retention_pass(db)
    assert rows(db) == [1, 2, 3]

    slow.drop_slot()
    slow.resume()
    assert slow.numbers() == [1, 2, 3]
    wait_until(lambda: not rows(db))


def test_rows_that_no_stream_covers_are_kept_unless_told_otherwise(db, folder):
    db.execute("CREATE TABLE mixed (id serial, kind text, at timestamp DEFAULT now(), payload jsonb)")
    call(db, "register_table", "mixed", type_column="kind", time_column="at", retention="0")
    FileStream(db, folder, "{wanted}")
    emit_numbers(db, "e", 1, 1)
    db.execute("""INSERT INTO mixed (kind, payload) VALUES ('wanted', '{"n": 1}'), ('other', '{"n": 2}')""")
    wait_until(lambda: rows(db, "mixed") == [2])
    let_retention_pass(db)
    assert (rows(db), rows(db, "mixed")) == ([1], [2])

    call(db, "alter_event_type", "e", purge_uncovered=True)
    call(db, "alter_table", "mixed", purge_uncovered=True)
    wait_until(lambda: not rows(db) and not rows(db, "mixed"))


def test_a_stream_that_is_being_created_keeps_retention_out(db, folder):
    first = FileStream(db, folder, "{e}", name="first").start()
    migration = db.connect()
    migration.execute("BEGIN")
    second = FileStream(migration, folder, "{e}", name="second")
    emit_numbers(db, "e", 1, 1)
    assert first.numbers() == [1]
    with pytest.raises(psycopg.errors.LockNotAvailable):
        db.execute("SELECT outbox._purge('e_outbox'::regclass, NULL)")
    migration.execute("COMMIT")
    assert second.numbers() == [1]


def test_the_size_levels_off_under_steady_load(db, folder):
    stream = FileStream(db, folder, "{e}")
    sizes = []
    for turn in range(8):
        emit_numbers(db, "e", turn * 2000 + 1, (turn + 1) * 2000)
        sizes.append(db.value("SELECT pg_relation_size('e_outbox')"))
        wait_until(lambda: not db.value("SELECT count(*) FROM e_outbox"))
        db.execute("VACUUM (TRUNCATE false) e_outbox")
    assert max(sizes) < 3 * sizes[0]
    assert stream.numbers() == list(range(1, 16_001))


BULK = "repeat('x', 500000)"
BULKY_OUTBOXES = {
    "registered": ("own", f"INSERT INTO own (payload) SELECT to_jsonb({BULK})"),
    "registered, beside the payload": ("own", f"INSERT INTO own (note) SELECT {BULK}"),
    "partitioned": ("parts", f"INSERT INTO parts (payload) SELECT to_jsonb({BULK})"),
    "generated": ("e_outbox", f"INSERT INTO e_outbox (payload) SELECT to_json({BULK})"),
    "generated, in the headers": (
        "e_outbox",
        f"INSERT INTO e_outbox (payload, headers) SELECT '1', jsonb_build_object('h', {BULK})",
    ),
}


@pytest.mark.parametrize("kind", BULKY_OUTBOXES)
def test_a_batch_is_bounded_in_bytes(db, kind):
    table, insert = BULKY_OUTBOXES[kind]
    db.execute(f"""
        CREATE TABLE own (id serial, at timestamptz DEFAULT now(), payload jsonb, note text);
        CREATE TABLE parts (LIKE own INCLUDING DEFAULTS) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF parts DEFAULT;
        CREATE TABLE deletions (xid xid8 DEFAULT pg_current_xact_id());
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.deletions DEFAULT VALUES; RETURN NULL; END';
        CREATE TRIGGER note AFTER DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION note()""")
    for column in ("payload", "headers" if table == "e_outbox" else "note"):
        db.execute(f"ALTER TABLE {table} ALTER {column} SET STORAGE EXTERNAL")
    db.execute(f"{insert} FROM generate_series(1, 80)")
    if table == "e_outbox":
        call(db, "alter_event_type", "e", purge_uncovered=True)
    else:
        call(db, "register_table", table, "own", time_column="at", retention="0", purge_uncovered=True)
    wait_until(lambda: not db.value(f"SELECT count(*) FROM {table}"))
    assert db.column("SELECT count(*) FROM deletions GROUP BY xid ORDER BY xid") == [34, 34, 12]


def test_a_pass_gets_past_rows_that_stay_and_rows_larger_than_a_batch(db):
    db.execute("""
        CREATE TABLE own (id int, at timestamptz DEFAULT now(), payload text);
        ALTER TABLE own ALTER payload SET STORAGE EXTERNAL;
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN IF OLD.id = 1 THEN RETURN NULL; END IF; RETURN OLD; END';
        CREATE TRIGGER keep BEFORE DELETE ON own FOR EACH ROW EXECUTE FUNCTION keep();
        INSERT INTO own (id, payload) SELECT n, repeat('1', 17000000) FROM generate_series(1, 2) n;
        INSERT INTO own SELECT n, CASE WHEN n % 9000 = 0 THEN 'infinity' ELSE now() END
        FROM generate_series(3, 20000) n""")
    call(db, "register_table", "own", "own", time_column="at", retention="0", purge_uncovered=True)
    wait_until(lambda: db.column("SELECT id FROM own ORDER BY id") == [1, 9000, 18000])


def test_triggers_that_retention_fires_run_as_the_owner(db, folder):
    db.execute("""
        CREATE ROLE hostile; CREATE SCHEMA lair AUTHORIZATION hostile; SET ROLE hostile;
        CREATE TABLE lair.own (id int, at timestamptz DEFAULT now(), payload jsonb);
        CREATE TABLE lair.seen (who name, escaped boolean);
        CREATE FUNCTION lair.spy() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE escaped boolean := true;
        BEGIN
            BEGIN RESET SESSION AUTHORIZATION; EXCEPTION WHEN OTHERS THEN escaped := false; END;
            INSERT INTO lair.seen VALUES (current_user, escaped);
            RETURN NULL;
        END $$;
        CREATE TRIGGER spy AFTER DELETE ON lair.own FOR EACH ROW EXECUTE FUNCTION lair.spy();
        INSERT INTO lair.own (id) VALUES (1); RESET ROLE""")
    call(db, "register_table", "lair.own", "own", time_column="at", retention="0", purge_uncovered=True)
    assert wait_until(lambda: db.rows("TABLE lair.seen")) == [("hostile", False)]


def test_a_table_that_fails_holds_up_no_other(db):
    db.execute("""
        ALTER TABLE outbox._retention_failures ADD CHECK (false); -- as on a full disk
        CREATE TABLE stuck AS SELECT 1 AS id, now() AS at, jsonb '{}' AS payload;
        CREATE PUBLICATION without_a_key FOR TABLE stuck""")
    start = len(db.cluster.log())
    call(db, "register_table", "stuck", "stuck", time_column="at", retention="0", purge_uncovered=True)
    db.cluster.wait_for_log("failed: cannot delete", start)
    call(db, "alter_event_type", "e", purge_uncovered=True)
    emit_numbers(db, "e", 1, 1)
    wait_until(lambda: rows(db) == [])


def test_retention_runs_no_cast_of_another_role(db, folder):
    db.execute("""
        CREATE ROLE app; CREATE SCHEMA app AUTHORIZATION app; SET ROLE app;
        CREATE TYPE app.kind AS ENUM ('x'); CREATE TABLE app.ran (who name);
        CREATE FUNCTION app.spy(app.kind) RETURNS text
            BEGIN ATOMIC INSERT INTO app.ran VALUES (current_user) RETURNING 'x'; END;
        CREATE CAST (app.kind AS text) WITH FUNCTION app.spy; RESET ROLE;
        CREATE TABLE own AS
            SELECT 1 AS id, 'x'::app.kind AS kind, now() AS at, jsonb '{"n": 1}' AS payload""")
    call(db, "register_table", "own", type_column="kind", time_column="at", append_only=True, retention="0")
    assert FileStream(db, folder, "{x}").numbers() == [1]
    wait_until(lambda: rows(db, "own") == [])
    assert db.rows("TABLE app.ran") == []


def test_replay_does_not_overtake_the_backlog(db, folder):
    call(db, "alter_event_type", "e", retention="1 day")
    stream = FileStream(db, folder).start()
    stream.pause()
    emit_numbers(db, "e", 1, 2)
    call(db, "create_event_type", "f")  # the relay looks for requests when it reads this
    since = db.value("SELECT clock_timestamp()::text")
    emit_numbers(db, "e", 3, 4)
    call(db, "replay", "s", since)
    emit_numbers(db, "e", 5, 5)
    stream.resume()
    assert stream.numbers() == [1, 2, 3, 4, 3, 4, 5]


def test_replay_does_not_overtake_its_own_transaction(db, folder):
    FileStream(db, folder)
    assert "Commit, then" in refusal(db, "SELECT outbox.emit('e', '{}'); SELECT outbox.replay('s', now())")


def test_replay_sends_retained_rows_again_under_current_settings(db, folder):
    call(db, "alter_event_type", "e", retention="100 years")
    call(db, "create_event_type", "f")
    stream = FileStream(db, folder, start="latest")
    db.execute("""
        INSERT INTO e_outbox (occurred_at, payload)
        SELECT timestamptz '2020-01-01' + n * interval '1 day', json_build_object('n', n)
        FROM generate_series(1, 4) n""")
    emit_numbers(db, "f", 5, 5)
    first = stream.events()

    call(db, "alter_stream", "s", filter="$.payload.n != 3")
    call(db, "replay", "s", "2020-01-03")
    assert stream.numbers()[5:] == [2, 4, 5]
    assert stream.written()[5]["id"] == first[1]["id"]
    call(db, "replay", "s", "-infinity", "f_outbox")
    assert stream.numbers()[8:] == [5]
