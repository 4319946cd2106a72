"""The event triggers, and the CONTEXT of what they and the management functions report."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness.streams import call, refusal
from harness.waiting import wait_until

MIGRATE = """
    CREATE FUNCTION migrate(statement text) RETURNS void
    LANGUAGE plpgsql AS $$ BEGIN EXECUTE statement; END $$"""


@pytest.fixture
def db(db):
    db.execute("CREATE TABLE orders (id int PRIMARY KEY, total int); INSERT INTO orders VALUES (1, 1)")
    return db


def test_each_phase_has_one_trigger_that_fires_for_a_replica_too(db):
    phases = ["ddl_command_end", "ddl_command_start", "sql_drop", "table_rewrite"]
    assert db.rows("SELECT evtevent, evtenabled FROM pg_event_trigger ORDER BY 1") == [
        (p, "A") for p in phases
    ]
    call(db, "capture", "orders", "o")
    db.execute("SET session_replication_role = replica")
    assert "is in a capture's key" in refusal(db, "ALTER TABLE orders DROP id")
    assert "unlogged" in refusal(db, "ALTER TABLE orders_o_outbox SET UNLOGGED")


@pytest.mark.parametrize("change", ["ADD note text DEFAULT 'new'", "ALTER total TYPE text"])
def test_a_table_that_is_captured_while_a_command_waits_for_it_is_checked(db, change):
    migration = db.connect()
    with ThreadPoolExecutor() as pool:
        with db.connection.transaction():
            call(db, "capture", "orders", "o", columns="{*}")
            altering = pool.submit(migration.execute, f"ALTER TABLE orders {change}")
            wait_until(lambda: db.value("SELECT true FROM pg_locks WHERE NOT granted") or altering.done())
        altering.result()
    assert "rows have changed without events" in migration.notices[0]


def test_an_old_snapshot_does_not_hide_that_a_table_has_become_an_outbox(db):
    db.execute(
        "CREATE TABLE events (id int, payload jsonb); CREATE ROLE app LOGIN; GRANT TRIGGER ON events TO app"
    )
    app = db.connect("app")
    app.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    call(db, "register_table", "events")
    trigger = "CREATE TRIGGER t BEFORE UPDATE ON events EXECUTE FUNCTION suppress_redundant_updates_trigger()"
    assert "must be owner of table" in refusal(app, trigger)


@pytest.mark.parametrize("how", ["", "CONCURRENTLY"])
def test_dropping_the_index_of_a_replica_identity_warns_of_that_table_alone(db, how):
    for table in ("a", "b"):
        db.execute(f"""
            CREATE TABLE {table} (n int NOT NULL); CREATE UNIQUE INDEX {table}_key ON {table} (n);
            ALTER TABLE {table} REPLICA IDENTITY USING INDEX {table}_key""")
        call(db, "register_cdc", table, table)
    for table in ("a", "b"):
        db.notices.clear()
        db.execute(f"DROP INDEX {how} {table}_key")
        assert len(db.notices) == 1 and f"table public.{table} has no primary key" in db.notices[0]


def contexts(db, statement):
    """Of each notice and of the error."""
    found = []

    def note(notice):
        found.append(notice.context)

    db.connection.add_notice_handler(note)
    try:
        with db.connection.transaction(force_rollback=True):
            db.execute(statement)
    except psycopg.Error as error:
        found.append(error.diag.context)
    db.connection.remove_notice_handler(note)
    return found


def test_messages_have_the_context_of_the_users_functions_and_no_other(db):
    db.execute(MIGRATE)
    call(db, "capture", "orders", "o")
    for statement in [
        "SELECT outbox.capture('orders', 'bad name')",  # an error from PL/pgSQL
        "SELECT outbox.capture('orders', 'p', operations => '{insrt}')",  # from C
        "SELECT outbox.capture('orders', 'p', condition => 'total >')",  # from the server's parser
        "SELECT outbox.drop_event_type('none', if_exists => true)",  # a notice
        "ALTER TABLE orders DROP id",  # an error in sql_drop
        "ALTER TABLE orders_o_outbox SET UNLOGGED",  # at the end of a command
        "ALTER TABLE orders ALTER total TYPE text",  # a warning there
        "ALTER SCHEMA outbox RENAME TO other",
    ]:
        assert contexts(db, statement) == [None], statement
        quoted = statement.replace("'", "''")
        assert contexts(db, f"SELECT migrate('{quoted}')") == [
            f'SQL statement "{statement}"\nPL/pgSQL function migrate(text) line 1 at EXECUTE'
        ]


def test_so_has_what_the_server_refuses_the_extension(db, folder):
    db.execute(MIGRATE)
    call(db, "create_sink", "bus", "file", {"path": str(folder / "events")})
    assert contexts(db, "SELECT outbox.create_stream('s', 'bus', '{*}', filter => '$.[')") == [None]
    db.execute("SET lock_timeout = 1")
    capture = "SELECT outbox.capture('orders', 'o')"
    with db.connect() as writer:
        writer.execute("BEGIN; LOCK orders")
        assert contexts(db, capture) == [None]
    db.execute("""
        RESET lock_timeout;
        CREATE FUNCTION forbid() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;
        CREATE EVENT TRIGGER forbid ON ddl_command_start WHEN TAG IN ('CREATE TABLE')
        EXECUTE FUNCTION forbid()""")
    trigger = "PL/pgSQL function public.forbid() line 1 at RAISE"
    assert contexts(db, capture) == [trigger]
    assert contexts(db, f"SELECT migrate($${capture}$$)") == [
        f'{trigger}\nSQL statement "{capture}"\nPL/pgSQL function migrate(text) line 1 at EXECUTE'
    ]
