"""What the update script makes of an earlier version, which each test makes up from the current one."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from psycopg import errors

from harness import machine
from harness.releases import catalog_differences
from harness.streams import call, refusal
from harness.waiting import wait_until

UPDATE = "ALTER EXTENSION pg_outbox UPDATE"


@pytest.fixture
def fresh(cluster):
    database = cluster.create_database()
    yield database
    database.drop()


@pytest.fixture
def make_earlier(db):
    """Turns the extension into version 0.0.0, by `statements`. The update then runs `migration`."""
    folder = Path(machine.run(machine.program("pg_config"), "--sharedir").strip()) / "extension"
    current = db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_outbox'")
    down, up = folder / f"pg_outbox--{current}--0.0.0.sql", folder / f"pg_outbox--0.0.0--{current}.sql"

    def make(statements="", migration=""):
        begin = "SELECT pg_temp.begin_update();"
        script = machine.run(machine.ROOT / "scripts/assemble-update", "0.0.0", current)
        down.write_text(statements)
        up.write_text(script.replace(begin, f"{begin} SELECT pg_temp.migrate_before($m${migration}$m$);"))
        for path in (down, up):
            path.chmod(0o644)
        db.execute(f"{UPDATE} TO '0.0.0'")

    yield make
    down.unlink()
    up.unlink()


# Each makes the earlier version differ in a way that CREATE OR REPLACE cannot undo.
OTHER_COLUMNS = """
    DROP VIEW outbox.event_types;
    CREATE VIEW outbox.event_types AS
    SELECT relation AS outbox, event_type, 1 AS obsolete FROM outbox._outboxes;
    GRANT SELECT ON outbox.event_types TO PUBLIC;"""
OTHER_ARGUMENTS = """
    DROP FUNCTION outbox.wait_for_delivery;
    CREATE FUNCTION outbox.wait_for_delivery(stream text) RETURNS boolean RETURN NULL::boolean;"""
OTHER_RESULT = """
    DROP FUNCTION outbox.diagnose;
    CREATE FUNCTION outbox.diagnose() RETURNS TABLE (problem text, severity text)
    BEGIN ATOMIC SELECT '', ''; END;"""


def test_any_definition_may_have_been_different(db, fresh, make_earlier):
    make_earlier(
        OTHER_COLUMNS
        + OTHER_ARGUMENTS
        + OTHER_RESULT
        + """
        DROP FUNCTION outbox.emit(text, jsonb, anycompatible, jsonb, uuid, regclass);
        CREATE FUNCTION outbox.emit(type text, payload jsonb, key anycompatible, a jsonb, b uuid, c regclass)
        RETURNS void LANGUAGE sql AS '';
        ALTER TYPE outbox._cron ADD ATTRIBUTE obsolete int;
        CREATE FUNCTION outbox._obsolete() RETURNS bigint RETURN (SELECT count(*) FROM outbox.event_types);
        CREATE VIEW outbox.obsolete AS SELECT outbox._obsolete();
        CREATE TRIGGER obsolete AFTER DELETE ON outbox._streams EXECUTE FUNCTION outbox._invalidate_caches();
        ALTER TABLE outbox._outboxes ENABLE TRIGGER invalidate_caches;
        ALTER FUNCTION outbox._trigger_prefix STABLE SET jit = off;
        COMMENT ON FUNCTION outbox._trigger_prefix IS 'obsolete';
        GRANT EXECUTE ON FUNCTION outbox._fail TO PUBLIC;
        GRANT SELECT ON outbox._streams TO pg_monitor;
        REVOKE EXECUTE ON FUNCTION outbox.grant_admin FROM PUBLIC;
        SELECT pg_extension_config_dump('outbox._members', '');
        SELECT pg_extension_config_dump('outbox._sinks', 'WHERE false');
        DROP INDEX outbox._dead_letters_due;
        ALTER TABLE outbox._streams ADD obsolete int;
        CREATE VIEW outbox._uses_obsolete AS SELECT obsolete FROM outbox._streams;
        CREATE FUNCTION outbox._reads_obsolete() RETURNS int RETURN (SELECT obsolete FROM outbox._streams);
        DROP TABLE outbox._configuration CASCADE""",
        migration="ALTER TABLE outbox._streams DROP obsolete",
    )
    overload = "SELECT 'outbox.emit(text, json, anycompatible, jsonb, uuid, regclass)'::regprocedure::oid"
    kept = db.value(overload)
    db.execute(UPDATE)
    assert catalog_differences(db, fresh) == set()
    assert db.value(overload) == kept
    assert db.value("SELECT count(*) FROM outbox._configuration") == 1


def test_the_comparison_finds_a_forgotten_migration(db, fresh, make_earlier):
    make_earlier(
        "ALTER TABLE outbox._sink_grants ADD obsolete int; ALTER TABLE outbox._sinks ALTER kind DROP NOT NULL"
    )
    db.execute(UPDATE)
    assert {name for name, _ in catalog_differences(db, fresh)} == {
        "table outbox._sink_grants",
        "table outbox._sinks",
    }


def test_views_functions_and_privileges_pass_to_what_replaces_an_object(db, make_earlier):
    call(db, "create_event_type", "e")
    make_earlier(OTHER_COLUMNS + OTHER_ARGUMENTS)
    db.execute("""
        CREATE ROLE app; CREATE ROLE latecomer;
        CREATE VIEW types WITH (security_barrier) AS SELECT event_type FROM outbox.event_types;
        CREATE VIEW names AS TABLE types;
        CREATE FUNCTION settle(name text) RETURNS boolean RETURN outbox.wait_for_delivery(name);
        REVOKE SELECT ON outbox.event_types FROM PUBLIC;
        GRANT SELECT (event_type, obsolete) ON outbox.event_types TO app;
        REVOKE EXECUTE ON FUNCTION outbox.wait_for_delivery FROM PUBLIC;
        GRANT EXECUTE ON FUNCTION outbox.wait_for_delivery TO app;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO latecomer;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO latecomer""")
    db.execute(UPDATE)

    assert db.column("TABLE names") == ["e"]
    options = db.rows("SELECT relowner::regrole::text, reloptions FROM pg_class WHERE relname = 'types'")
    assert options == [("postgres", ["security_barrier=true"])]
    db.execute("SET ROLE app")
    assert 'stream "x" does not exist' in refusal(db, "SELECT settle('x')")
    db.execute("SET ROLE latecomer")
    for statement in ("TABLE outbox.event_types", "SELECT outbox.wait_for_delivery('x')"):
        with pytest.raises(errors.InsufficientPrivilege):
            db.execute(statement)
    db.execute("RESET ROLE; DROP VIEW names, types; DROP FUNCTION settle")  # They have not become members.


def test_what_no_longer_fits_is_named_and_not_dropped(db, fresh, make_earlier):
    make_earlier(OTHER_COLUMNS + OTHER_RESULT)
    db.execute("""
        CREATE VIEW lost_column AS SELECT obsolete FROM outbox.event_types;
        CREATE VIEW moved_columns AS SELECT problem FROM outbox.diagnose();
        CREATE MATERIALIZED VIEW stored AS SELECT event_type FROM outbox.event_types""")
    with pytest.raises(errors.DependentObjectsStillExist) as refused:
        db.execute(UPDATE)
    assert sorted(refused.value.diag.message_detail.splitlines()) == [
        "materialized view public.stored depends on view outbox.event_types",
        "view public.lost_column depends on view outbox.event_types",
        "view public.moved_columns depends on function outbox.diagnose()",
    ]
    db.execute(f"DROP VIEW lost_column, moved_columns; DROP MATERIALIZED VIEW stored; {UPDATE}")
    assert catalog_differences(db, fresh) == set()


def test_the_update_runs_no_code_of_another_role(db, make_earlier):
    make_earlier(OTHER_COLUMNS + OTHER_ARGUMENTS)
    db.execute("""
        CREATE ROLE app; CREATE SCHEMA app AUTHORIZATION app; SET ROLE app;
        CREATE FUNCTION app.is_own() RETURNS boolean LANGUAGE plpgsql AS $$
            BEGIN ASSERT current_user = 'app'; RETURN true; END $$;
        CREATE DOMAIN app.checked AS int CHECK (app.is_own());
        CREATE VIEW app.types AS SELECT event_type, '{1}'::app.checked[] AS bait FROM outbox.event_types;
        CREATE FUNCTION app.settle() RETURNS boolean
        RETURN outbox.wait_for_delivery('s') AND '{1}'::app.checked[] IS NULL;
        RESET ROLE""")
    with pytest.raises(errors.DependentObjectsStillExist) as refused:
        db.execute(UPDATE)
    assert "app.types" in refused.value.diag.message_detail
    assert "app.settle" in refused.value.diag.message_detail
    db.execute(f"DROP SCHEMA app CASCADE; {UPDATE}")


def test_writers_go_on_while_the_update_waits_for_one_of_them(db, make_earlier):
    for table in "ab":
        db.execute(
            f"CREATE TABLE {table} (id serial, payload jsonb); SELECT outbox.register_table('{table}')"
        )
    make_earlier()
    slow, updater = db.connect(), db.connect()
    slow.execute("BEGIN; INSERT INTO b DEFAULT VALUES")
    updater.execute("SET lock_timeout = '100ms'")
    assert "could not lock public.b" in refusal(updater, UPDATE)
    updater.execute("RESET lock_timeout")

    waits = "SELECT true FROM pg_locks WHERE relation = 'b'::regclass AND NOT granted"
    with ThreadPoolExecutor() as pool:
        update = pool.submit(updater.execute, UPDATE)
        try:
            wait_until(lambda: db.value(waits))
            # This closes a cycle with the update, whose first try holds a and wants b.
            slow.execute("INSERT INTO a DEFAULT VALUES")
            wait_until(lambda: db.value(waits))
            db.execute("INSERT INTO a DEFAULT VALUES; INSERT INTO b DEFAULT VALUES")
            assert not update.done()
        finally:
            slow.execute("COMMIT")
        update.result()
    assert db.rows("SELECT (SELECT count(*) FROM a), (SELECT count(*) FROM b)") == [(2, 2)]


def test_busy_writers_that_take_outboxes_in_any_order_let_the_update_in(db, make_earlier):
    db.execute("CREATE TABLE t (id serial PRIMARY KEY); SELECT outbox.capture('t', 't')")
    db.execute("SELECT outbox.create_event_type('a'), outbox.create_event_type('b')")
    make_earlier()
    writes = [
        "SELECT outbox.emit('a', '{}')",
        "SELECT outbox.emit('b', '{}')",
        "INSERT INTO t DEFAULT VALUES",
    ]
    stop = threading.Event()

    def keep_writing(order):
        with db.connect() as session:
            while not stop.is_set():
                session.execute("; SELECT pg_sleep(0.01); ".join(order))

    orders = list(itertools.permutations(writes)) * 2
    with ThreadPoolExecutor(len(orders)) as pool:
        runs = [pool.submit(keep_writing, order) for order in orders]
        try:
            wait_until(lambda: db.value("SELECT count(*) > 50 FROM t"))
            db.execute("SET lock_timeout = '30s'")
            db.execute(UPDATE)
        finally:
            stop.set()
        for run in runs:
            run.result()
    assert len({db.value(f"SELECT count(*) FROM {name}") for name in ("a_outbox", "b_outbox", "t")}) == 1


def test_an_old_snapshot_is_refused(db, make_earlier):
    make_earlier()
    db.execute("SET default_transaction_isolation = 'repeatable read'")
    assert "READ COMMITTED" in refusal(db, UPDATE)
    db.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; {UPDATE}; COMMIT")
    assert "version_mismatch" not in db.column("SELECT problem FROM outbox.diagnose()")
