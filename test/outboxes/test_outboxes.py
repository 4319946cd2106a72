"""Outboxes and captures across sessions, drivers and dumps. What one session can show is in sql/."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.types.json import Json, Jsonb

from harness import machine
from harness.cluster import server_version
from harness.waiting import wait_until

SHOP = """
    CREATE ROLE keeper LOGIN;
    SELECT outbox.grant_admin('keeper');
    CREATE SCHEMA shop AUTHORIZATION keeper;
    SET ROLE keeper;
    CREATE TYPE shop.state AS ENUM ('draft', 'placed');
    CREATE TABLE shop.orders (gone int, id int PRIMARY KEY, state shop.state, note text)
        PARTITION BY HASH (id);
    ALTER TABLE shop.orders DROP gone;
    CREATE TABLE shop.orders0 PARTITION OF shop.orders FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE shop.orders1 PARTITION OF shop.orders FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE TABLE shop.legacy (id int, body jsonb);
    ALTER TABLE shop.legacy REPLICA IDENTITY FULL;
    SELECT outbox.register_table('shop.legacy', payload_column => 'body', operations => '{insert,delete}');
    SELECT outbox.capture('shop.orders', 'order.{op}', condition => $$ state = 'placed' AND id > 0 $$);
    CREATE TABLE shop.carts (id int PRIMARY KEY);
    CREATE TABLE shop.items (cart int PRIMARY KEY REFERENCES shop.carts);
    SELECT outbox.capture_aggregate('shop.carts', 'cart', '{shop.items}',
                                    'SELECT json_agg(cart) FROM shop.items WHERE cart = $1');
    ALTER TABLE shop.orders RENAME note TO remark;
    INSERT INTO shop.orders SELECT n, 'placed' FROM generate_series(1, 100) n;
    RESET ROLE;
"""
STATE = [
    "SELECT * FROM outbox.event_types ORDER BY event_type",
    "SELECT * FROM outbox.captures",
    "SELECT * FROM outbox.aggregates",
    "SELECT * FROM shop.orders_order_op_outbox ORDER BY seq",
]


def client(name, *arguments):
    return machine.run_as_server(machine.program(name), *arguments)


@pytest.fixture
def target(db):
    """An empty database to restore into."""
    name = f"{db.name}_restored"
    db.execute(f"CREATE DATABASE {name}")
    database = db.cluster.database(name)
    yield database
    database.drop()


def restore_plain(db, target, folder, *options):
    client("pg_dump", "-d", db.dsn, "-f", folder / "dump.sql", *options)
    client("psql", "-X", "-v", "ON_ERROR_STOP=1", "-d", target.dsn, "-f", folder / "dump.sql")


def restore_parallel(db, target, folder):
    client("pg_dump", "-d", db.dsn, "-Fd", "-j2", "-f", folder / "dump")
    client("pg_restore", "-d", target.dsn, "--exit-on-error", "-j16", folder / "dump")


def restore_as_each_owner(db, target, folder):
    db.execute(f"GRANT CREATE ON DATABASE {target.name} TO keeper")
    restore_plain(db, target, folder, "--use-set-session-authorization")


def restore_over_itself(db, target, folder):
    # --clean cannot drop the primary key of a partition.
    db.execute("ALTER TABLE shop.orders DROP CONSTRAINT orders_pkey")
    for _ in range(2):
        restore_plain(db, target, folder, "--clean", "--if-exists")


@pytest.mark.parametrize(
    "restore",
    [
        *(
            pytest.param(r, marks=pytest.mark.smoke)
            for r in (restore_plain, restore_parallel, restore_over_itself)
        ),
        restore_as_each_owner,
    ],
)
def test_a_dump_keeps_everything_and_adds_no_event(db, target, folder, restore):
    db.execute(SHOP)
    restore(db, target, folder)
    assert [target.rows(query) for query in STATE] == [db.rows(query) for query in STATE]

    keeper = target.connect("keeper")
    keeper.execute("INSERT INTO shop.orders VALUES (101, 'draft'), (102, 'placed')")
    assert keeper.rows("SELECT seq, payload FROM shop.orders_order_op_outbox WHERE key::int > 100") == [
        (101, {"id": 102, "state": "placed", "note": None})
    ]
    keeper.execute("SELECT outbox.drop_capture('shop.orders', 'order.{op}')")
    assert keeper.notices == []


def test_a_partition_that_pg_restore_loads_late_adds_no_event(db):
    db.execute(SHOP + "TRUNCATE shop.orders_order_op_outbox; CREATE ROLE clerk")
    db.execute("GRANT USAGE ON SCHEMA shop TO clerk; GRANT ALL ON shop.orders0 TO clerk")
    db.execute("CREATE TABLE kept AS TABLE shop.orders0; GRANT ALL ON kept TO clerk")
    db.execute("SET application_name = pg_restore")
    load = "TRUNCATE shop.orders0; INSERT INTO shop.orders0 TABLE kept"
    db.execute(load)
    assert db.value("SELECT count(*) FROM shop.orders_order_op_outbox") == 0
    db.execute(f"SET ROLE clerk; {load}; RESET ROLE")
    assert db.value("SELECT count(*) FROM shop.orders_order_op_outbox WHERE op = 'create'") == db.value(
        "SELECT count(*) FROM kept"
    )


def test_other_sessions_follow_changes_even_with_an_old_snapshot(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int); SELECT outbox.capture('t', 'e')")
    db.execute("SELECT outbox.create_event_type('note')")
    writer = db.connect()
    writer.execute("INSERT INTO t VALUES (1, 1); SELECT outbox.emit('note', '1')")
    writer.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.execute("SELECT outbox.alter_capture('t', 'e', columns => '{a}')")
    db.execute("SELECT outbox.drop_event_type('note'); SELECT outbox.create_event_type('note')")
    writer.execute("INSERT INTO t VALUES (2, 2); SELECT outbox.emit('note', '2'); COMMIT")
    assert db.column("SELECT payload FROM t_e_outbox ORDER BY seq") == [{"id": 1, "a": 1}, {"a": 2}]
    assert db.column("SELECT payload FROM note_outbox") == [2]


def run_blocked(db, blocker, query, session=None):
    """Runs `query` in another session, and commits `blocker` once that waits for a lock."""
    session = session or db.connect()
    pid = session.value("SELECT pg_backend_pid()")
    with ThreadPoolExecutor() as pool:
        result = pool.submit(session.value, query)
        try:
            wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [pid]))
        finally:
            blocker.execute("COMMIT")
        return result.result()


@pytest.mark.parametrize("call", ["register_table('t')", "capture('t', 'e')"])
def test_setting_up_waits_for_open_writers_of_any_partition(db, call):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, payload json) PARTITION BY LIST (id)")
    db.execute("CREATE TABLE part PARTITION OF t DEFAULT")
    writer = db.connect()
    writer.execute("BEGIN; INSERT INTO part VALUES (1)")
    run_blocked(db, writer, f"SELECT outbox.{call}")
    assert db.value("SELECT count(*) FROM outbox.event_types") == 1


def test_the_same_call_from_two_sessions_makes_one_capture(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    first = db.connect()
    first.execute("BEGIN; SELECT outbox.capture('t', 'e')")
    assert run_blocked(db, first, "SELECT outbox.capture('t', 'e')") == "t_e_outbox"
    assert db.value("SELECT count(*) FROM outbox.event_types") == 1


def test_emit_finds_an_outbox_that_was_replaced_while_it_waited(db):
    db.execute("SELECT outbox.create_event_type('e')")
    migration = db.connect()
    migration.execute("BEGIN; SELECT outbox.drop_event_type('e'); SELECT outbox.create_event_type('e')")
    event = run_blocked(db, migration, "SELECT outbox.emit('e', '1')")
    assert db.column("SELECT id FROM e_outbox") == [event]


@pytest.fixture
def rivals(db):
    """Sessions of the owner of table t, and of a role with every privilege on it."""
    owner, other = f"{db.name}_owner", f"{db.name}_other"
    db.execute(f"""
        CREATE ROLE {owner} LOGIN; CREATE ROLE {other} LOGIN;
        SELECT outbox.grant_admin('{owner}');
        GRANT CREATE ON SCHEMA public TO {owner};
        CREATE TABLE t (id int PRIMARY KEY, payload json, at timestamptz);
        ALTER TABLE t OWNER TO {owner};
        GRANT ALL ON t TO {other};
        CREATE FUNCTION theirs() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        ALTER FUNCTION theirs OWNER TO {other}
    """)
    return db.connect(owner), db.connect(other)


OLD_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"
THEIR_TRIGGER = "CREATE TRIGGER theirs AFTER DELETE ON t EXECUTE FUNCTION theirs()"


def test_an_old_snapshot_does_not_hide_an_outbox_from_create_trigger(rivals):
    owner, other = rivals
    other.execute(OLD_SNAPSHOT)
    owner.execute("SELECT outbox.register_table('t')")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="must be owner"):
        other.execute(THEIR_TRIGGER)


def test_an_old_snapshot_does_not_hide_a_trigger_from_retention(rivals):
    owner, other = rivals
    owner.execute(OLD_SNAPSHOT)
    other.execute(THEIR_TRIGGER)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match='trigger "theirs"'):
        owner.execute("SELECT outbox.register_table('t', time_column => 'at', retention => '1 day')")


def test_an_old_snapshot_does_not_keep_a_former_owner(db, rivals):
    owner, _ = rivals
    owner.execute(OLD_SNAPSHOT)
    db.execute("ALTER TABLE t OWNER TO CURRENT_USER")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="must be owner"):
        owner.execute("SELECT outbox.register_table('t')")


@pytest.mark.parametrize("call", ["register_table('t')", "drop_capture('t', 'e')"])
def test_an_owner_that_was_replaced_while_it_waited_is_refused(db, rivals, call):
    owner, _ = rivals
    owner.execute("SELECT outbox.capture('t', 'e')")
    migration = db.connect()
    migration.execute("BEGIN; ALTER TABLE t OWNER TO CURRENT_USER")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="must be owner"):
        run_blocked(db, migration, f"SELECT outbox.{call}", owner)


@pytest.mark.parametrize("payload", ['{"a": 1}', Json({"a": 1}), Jsonb({"a": 1})])
def test_emit_takes_a_drivers_parameters(db, payload):
    db.execute("SELECT outbox.create_event_type('e')")
    for key in ["k", 7, None]:
        db.execute("SELECT outbox.emit(%s, %s, %s)", ["e", payload, key])
    assert db.rows("SELECT key, payload FROM e_outbox ORDER BY seq") == [
        (k, {"a": 1}) for k in ["k", "7", None]
    ]


@pytest.mark.parametrize("transform", [None, "wrap"])
def test_memory_does_not_grow_with_the_number_of_events(db, transform):
    db.execute("CREATE TYPE pair AS (a int[], b interval); CREATE TABLE t (id int PRIMARY KEY, p pair)")
    db.execute("""
        CREATE FUNCTION wrap(change jsonb) RETURNS SETOF outbox.message LANGUAGE plpgsql AS
            $$ BEGIN RETURN NEXT ('e', NULL, change, NULL)::outbox.message; END $$
    """)
    db.execute(
        "SELECT outbox.capture('t', 'e', condition => 'id::text <> ''0''', transform => %s)", [transform]
    )
    db.execute("""
        CREATE FUNCTION measure() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            RAISE NOTICE '%', (SELECT sum(total_bytes) FROM pg_backend_memory_contexts
                               WHERE name !~ '^AfterTrigger');
            RETURN NULL;
        END $$;
        CREATE TRIGGER zz AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id IN (100, 101, 30000))
            EXECUTE FUNCTION measure();
        INSERT INTO t SELECT n, '("{1}",1 day)' FROM generate_series(1, 30000) n
    """)
    early, late = (int(notice.split()[1]) for notice in db.notices[-2:])
    assert late - early < 200_000


def test_the_script_refuses_a_prepared_schema(db):
    db.execute("DROP EXTENSION pg_outbox; CREATE SCHEMA outbox")
    with pytest.raises(psycopg.errors.DuplicateSchema):
        db.execute("CREATE EXTENSION pg_outbox")


def test_outboxes_need_no_preloading(make_cluster):
    db = make_cluster({"shared_preload_libraries": None, "wal_level": "replica"}).create_database()
    db.execute("CREATE TABLE t (id int PRIMARY KEY); SELECT outbox.capture('t', 'e')")
    db.connect().execute("INSERT INTO t VALUES (1); SELECT outbox.emit('e', '2')")
    assert db.column("SELECT payload FROM t_e_outbox ORDER BY seq") == [{"id": 1}, 2]
    db.execute("SELECT outbox.capture_aggregate('t', 'whole')")
    db.connect().execute("INSERT INTO t VALUES (2)")
    assert db.column("SELECT payload FROM t_whole_outbox") == [{"id": 2}]


def test_virtual_columns_serve_only_in_predicates(db):
    if server_version() < 18:
        pytest.skip("virtual generated columns came with PostgreSQL 18")
    db.execute("CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL)")
    for call in ["capture('t', 'e', columns => '{twice}')", "register_table('t', id_column => 'twice')"]:
        with pytest.raises(psycopg.errors.FeatureNotSupported, match="virtual"):
            db.execute(f"SELECT outbox.{call}")
    db.execute("SELECT outbox.capture('t', 'e', columns => '{*}', condition => 'twice = 4')")
    db.execute("INSERT INTO t VALUES (1), (2)")
    assert db.column("SELECT payload FROM t_e_outbox") == [{"id": 2}]


def test_a_key_change_is_captured_without_updates(db):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int);
        INSERT INTO t VALUES (1, 0);
        SELECT outbox.capture('t', 'e', operations => '{insert,delete}');
        UPDATE t SET n = 1;
        UPDATE t SET id = 2
    """)
    assert db.rows("SELECT op, key FROM t_e_outbox ORDER BY seq") == [("delete", "1"), ("create", "2")]


@pytest.mark.parametrize("ddl", ["CREATE TABLE new () INHERITS (t)", "ALTER TABLE old INHERIT t"])
def test_a_captured_table_cannot_get_children_that_it_would_miss(db, ddl):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE old (LIKE t); SELECT outbox.capture('t', 'e')"
    )
    with pytest.raises(psycopg.errors.WrongObjectType, match="inheritance parent"):
        db.execute(ddl)
