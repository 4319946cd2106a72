"""What the code that runs at commit, its locks and its guards must not do to others."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from test_aggregates import SHOP, assert_consumers_have_the_tables, begin, commit_behind, stall

from harness.cluster import server_version
from harness.waiting import wait_until


@pytest.fixture
def shop(db):
    db.execute(SHOP)
    db.execute("UPDATE orders SET note = 'known'")
    return db


def test_a_grandchild_is_not_lost_while_its_parent_gets_a_root(shop):
    shop.execute("UPDATE lines SET order_id = NULL WHERE id = 10")
    writer = begin(shop, "UPDATE options SET n = 1 WHERE line_id = 10")
    commit_behind(shop, [writer], stall(shop, "UPDATE lines SET order_id = 2 WHERE id = 10"))
    assert_consumers_have_the_tables(shop)


def test_a_prepared_transaction_holds_up_only_its_own_roots(shop):
    shop.execute("""
        CREATE TABLE others (id int PRIMARY KEY);
        SELECT outbox.capture_aggregate('others', 'other');
        SET lock_timeout = '1s';
        SET synchronous_commit = off
    """)
    release = stall(shop, "INSERT INTO orders SELECT generate_series(11, 30)")
    try:
        for first in range(100, 300, 20):
            shop.execute(f"INSERT INTO orders SELECT generate_series({first}, {first} + 19)")
        shop.execute("INSERT INTO others SELECT generate_series(1, 2000)")
    finally:
        release()


@pytest.mark.parametrize("many_first", [True, False])
def test_many_roots_and_one_of_them_take_turns(shop, many_first):
    many = "INSERT INTO orders SELECT generate_series(100, 200); UPDATE lines SET n = 1 WHERE id = 10"
    one = "UPDATE lines SET n = 2 WHERE id = 11"
    first, second = (many, one) if many_first else (one, many)
    commit_behind(shop, [begin(shop, second)], stall(shop, first))
    assert_consumers_have_the_tables(shop)


def test_a_migration_that_first_locks_out_writers_does_not_deadlock(shop):
    writer = begin(shop, "UPDATE lines SET n = 1 WHERE id = 10")
    migration = shop.connect()
    pid = migration.connection.info.backend_pid
    with ThreadPoolExecutor() as pool:
        done = pool.submit(
            migration.execute,
            """BEGIN; LOCK orders, lines, options IN SHARE ROW EXCLUSIVE MODE;
               ALTER TABLE orders ADD a int; ALTER TABLE lines ADD b int; COMMIT""",
        )
        try:
            wait_until(lambda: shop.value("SELECT pg_blocking_pids(%s)", [pid]))
        finally:
            writer.execute("COMMIT")
        done.result(timeout=30)


def test_a_cursor_left_open_at_commit_is_closed(shop):
    shop.execute("""
        CREATE FUNCTION first_line(root int) RETURNS json LANGUAGE plpgsql STABLE AS $$
        DECLARE
            ids CURSOR FOR SELECT id FROM public.lines WHERE order_id = root ORDER BY id;
            first int;
        BEGIN
            OPEN ids;
            FETCH ids INTO first;
            RETURN to_json(first);
        END $$;
        SELECT outbox.alter_aggregate('orders', 'order', query => 'SELECT first_line($1)')
    """)
    writer = shop.connect()
    writer.execute("BEGIN; DECLARE kept CURSOR WITH HOLD FOR SELECT 1; UPDATE lines SET n = 1 WHERE id = 10")
    writer.execute("COMMIT")
    assert writer.column("SELECT name FROM pg_cursors WHERE name <> ''") == ["kept"]
    stall(writer, "UPDATE lines SET n = 1 WHERE id = 20")()
    assert writer.column("SELECT payload FROM orders_order_outbox ORDER BY seq")[-2:] == [10, 20]


def test_a_volatile_function_would_read_an_old_snapshot(shop):
    shop.execute("""
        CREATE FUNCTION total(root int) RETURNS json
            RETURN (SELECT to_json(sum(n)) FROM lines WHERE order_id = root)
    """)
    change = (
        "SELECT outbox.alter_aggregate('orders', 'order', query => 'SELECT total($1) WHERE random() < 2')"
    )
    with pytest.raises(psycopg.errors.InvalidFunctionDefinition, match=r"total\(integer\) is VOLATILE"):
        shop.execute(change)
    shop.execute(f"ALTER FUNCTION total STABLE; {change}")
    second = begin(shop, "UPDATE lines SET n = 2 WHERE id = 11", "REPEATABLE READ")
    shop.execute("UPDATE lines SET n = 1 WHERE id = 10")
    second.execute("COMMIT")
    assert shop.value("SELECT payload FROM orders_order_outbox ORDER BY seq DESC") == 3


def test_one_owner_cannot_block_the_ddl_of_others(shop):
    shop.execute("""
        CREATE ROLE saboteur LOGIN;
        CREATE ROLE bystander;
        SELECT outbox.grant_admin('saboteur');
        CREATE SCHEMA own AUTHORIZATION saboteur
    """)
    shop.connect("saboteur").execute("""
        CREATE TABLE own.things (id int PRIMARY KEY);
        SELECT outbox.capture_aggregate('own.things', 'thing');
        SET check_function_bodies = off; SET client_min_messages = warning; -- as a dump does
        REVOKE SELECT ON own.things FROM saboteur
    """)
    shop.execute("ALTER TABLE orders ADD a int")
    shop.execute("GRANT saboteur TO bystander; REVOKE saboteur FROM bystander")
    shop.execute("SELECT outbox.capture_aggregate('orders', 'id', query => 'SELECT to_json($1)')")
    shop.execute("REVOKE INSERT ON own.things FROM saboteur")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        shop.execute("ALTER SCHEMA own OWNER TO bystander")


def test_a_reader_cannot_keep_its_privilege_with_a_publisher(shop):
    shop.execute("""
        CREATE ROLE lodger LOGIN;
        SELECT outbox.grant_admin('lodger');
        CREATE SCHEMA lodger AUTHORIZATION lodger;
        GRANT SELECT ON orders TO lodger
    """)
    shop.connect("lodger").execute("""
        SELECT outbox.create_event_type('copy');
        SELECT outbox.create_publisher('copy', 'copy',
            'SELECT id AS key, to_jsonb(o) AS payload FROM orders o WHERE $1 < $2', '2999-01-01', '1 day')
    """)
    shop.execute("REVOKE SELECT ON orders FROM lodger")
    assert not shop.value("SELECT has_table_privilege('lodger', 'orders', 'SELECT')")


@pytest.fixture
def far_shop(shop):
    """With a foreign table `far`, which is a partition of `anywhere`."""
    if not shop.value("SELECT count(*) FROM pg_available_extensions WHERE name = 'postgres_fdw'"):
        pytest.skip("needs postgres_fdw")
    info = shop.connection.info
    shop.execute(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{info.host}', port '{info.port}', dbname '{info.dbname}',
                     use_remote_estimate 'true');
        CREATE USER MAPPING FOR CURRENT_USER SERVER here OPTIONS (user '{info.user}');
        CREATE SCHEMA remote;
        CREATE TABLE remote.rows (id int);
        CREATE TABLE anywhere (id int) PARTITION BY LIST (id);
        CREATE FOREIGN TABLE far PARTITION OF anywhere DEFAULT
            SERVER here OPTIONS (schema_name 'remote', table_name 'rows')
    """)
    return shop


def test_a_query_on_a_foreign_table_is_refused(far_shop):
    with pytest.raises(psycopg.errors.FeatureNotSupported, match=r"foreign table public\.far"):
        far_shop.execute("""
            CREATE VIEW near AS TABLE far;
            SELECT outbox.alter_aggregate('orders', 'order',
                query => 'SELECT to_json(id) FROM near WHERE id = $1')
        """)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "use",
    [
        "PERFORM FROM public.far",
        "EXECUTE 'EXPLAIN TABLE public.far'",
        "INSERT INTO public.anywhere VALUES (1)",
        "ANALYZE public.far",
        "TRUNCATE public.far",
        "IMPORT FOREIGN SCHEMA remote FROM SERVER here INTO public",
    ],
)
def test_a_foreign_server_is_not_reached_at_commit(far_shop, use):
    """If it were, postgres_fdw would make the server panic, even though the function catches every error."""
    far_shop.execute(f"""
        CREATE TABLE outcomes (code text);
        CREATE FUNCTION use_far() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {use}; END $$;
        CREATE FUNCTION try_far() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM set_config(name, '', true) FROM pg_settings
            WHERE name = 'restrict_nonsystem_relation_kind';
            PERFORM public.use_far();
            RETURN NEW;
        EXCEPTION WHEN OTHERS THEN
            INSERT INTO public.outcomes VALUES (SQLSTATE);
            RETURN NEW;
        END $$;
        CREATE TRIGGER far BEFORE INSERT ON orders_order_outbox FOR EACH ROW EXECUTE FUNCTION try_far()
    """)
    update = "UPDATE orders SET note = 'far' WHERE id = 1"
    writer = far_shop.connect()
    writer.execute(update)
    # Now plans and the wrapper's functions are cached, and its callback is the later one, so it runs first.
    writer.execute("BEGIN; SELECT use_far(); ROLLBACK")
    writer.execute(update)
    assert far_shop.column("TABLE outcomes") == ["0A000", "0A000"]
    # The application's own use is not affected.
    writer.execute(f"INSERT INTO far VALUES (7); {update}")
    assert writer.column("TABLE far") == [7]


def test_a_foreign_table_newer_than_the_session_is_not_reached_at_commit(far_shop):
    far_shop.execute("""
        CREATE FUNCTION count_later(root int) RETURNS json LANGUAGE plpgsql STABLE AS
            'BEGIN RETURN (SELECT to_json(count(*)) FROM public.later); END';
        CREATE FOREIGN TABLE later (id int) SERVER here OPTIONS (schema_name 'remote', table_name 'rows');
        SELECT count_later(1);
        SELECT outbox.alter_aggregate('orders', 'order', query => 'SELECT count_later($1)')
    """)
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="cannot use a foreign table"):
        far_shop.execute("UPDATE orders SET note = 'far'")


def test_altering_one_aggregate_leaves_the_others_for_the_commit(shop):
    shop.execute("""
        CREATE TABLE others (id int PRIMARY KEY);
        SELECT outbox.capture_aggregate('others', 'other');
        SET lock_timeout = '5s'
    """)
    migration = begin(
        shop,
        """UPDATE lines SET n = 1 WHERE id = 10; INSERT INTO others VALUES (1);
           SAVEPOINT s; SELECT outbox.drop_aggregate('others', 'other'); ROLLBACK TO s;
           SELECT outbox.drop_aggregate('others', 'other')""",
    )
    shop.execute("UPDATE lines SET n = 2 WHERE id = 11")
    migration.execute("COMMIT")
    assert shop.column("SELECT key FROM others_other_outbox") == ["1"]
    assert_consumers_have_the_tables(shop)


def test_retyping_a_key_does_not_deadlock_with_a_writer_of_the_same_root(shop):
    writer = begin(shop, "UPDATE lines SET n = 2 WHERE id = 11")
    migration = begin(shop, "UPDATE lines SET n = 1 WHERE id = 10")
    pid = migration.connection.info.backend_pid
    with ThreadPoolExecutor() as pool:
        done = pool.submit(migration.execute, "ALTER TABLE lines ALTER order_id TYPE bigint; COMMIT")
        try:
            wait_until(lambda: shop.value("SELECT pg_blocking_pids(%s)", [pid]))
        finally:
            writer.execute("COMMIT")
        done.result(timeout=30)
    assert_consumers_have_the_tables(shop)


def test_a_transaction_may_turn_read_only_after_its_changes(shop):
    shop.execute("BEGIN; UPDATE lines SET n = 1; SET TRANSACTION READ ONLY; COMMIT AND CHAIN")
    assert shop.value("SHOW transaction_read_only") == "on"
    assert_consumers_have_the_tables(shop)


@pytest.mark.parametrize(
    ("change", "events"),
    [
        ("UPDATE roots SET k = 1.00", [("delete", "1.0"), ("create", "1.00")]),
        ("UPDATE roots SET k = 1.00; UPDATE roots SET k = 1.0", [("update", "1.0")]),
        ("UPDATE roots SET k = 1.00; DELETE FROM roots", [("delete", "1.0")]),
        ("UPDATE roots SET k = 1.00, gone = true", [("delete", "1.0")]),
        ("DELETE FROM roots; INSERT INTO roots VALUES (1)", [("delete", "1.0"), ("create", "1")]),
        ("INSERT INTO roots VALUES (2.0); UPDATE roots SET k = 2 WHERE k = 2", [("create", "2")]),
    ],
)
def test_consumers_forget_a_key_that_is_spelled_anew(db, change, events):
    db.execute("""
        CREATE TABLE roots (k numeric PRIMARY KEY, gone boolean);
        INSERT INTO roots VALUES (1.0);
        SELECT outbox.capture_aggregate('roots', 'root', deleted_when => 'gone')
    """)
    db.execute(change)
    assert db.rows("SELECT op, key FROM roots_root_outbox ORDER BY seq") == events


@pytest.mark.parametrize("key", ["PRIMARY KEY", "UNIQUE, id serial PRIMARY KEY"])
def test_children_are_found_by_the_collation_of_the_key(db, icu, key):
    if server_version() >= 18:
        pytest.skip("the server refuses such a foreign key")
    db.execute(f"""
        CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        CREATE TABLE users (email text COLLATE caseless {key});
        CREATE TABLE logins (email varchar PRIMARY KEY REFERENCES users (email));
        INSERT INTO users VALUES ('Ann');
        SELECT outbox.capture_aggregate('users', 'user', '{{logins}}');
        INSERT INTO logins VALUES ('ann')
    """)
    assert db.column("SELECT payload -> 'logins' FROM users_user_outbox") == [[{"email": "ann"}]]


@pytest.mark.parametrize(
    "use",
    [
        "SELECT outbox.capture('lines', 'other', condition => 'look(to_jsonb(id)) IS NULL')",
        "SELECT outbox.capture('lines', 'other', transform => 'look')",
        "SELECT outbox.alter_aggregate('orders', 'order', query => 'SELECT to_json(look(to_jsonb($1)))')",
        "CREATE TRIGGER t BEFORE INSERT ON orders_order_outbox FOR EACH ROW EXECUTE FUNCTION look_too()",
    ],
)
def test_an_owners_function_does_not_find_a_writers_temporary_view(shop, use):
    shop.execute(f"""
        CREATE VIEW whose AS SELECT 'the owner''s' AS view;
        CREATE FUNCTION look(change jsonb) RETURNS outbox.message LANGUAGE plpgsql STABLE
            SET search_path = public AS 'BEGIN RAISE NOTICE ''%'', (TABLE whose); RETURN NULL; END';
        CREATE FUNCTION look_too() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM public.look(NULL); RETURN NEW; END';
        {use}
    """)
    writer = shop.connect()
    writer.execute("CREATE TEMP VIEW whose AS SELECT 'the writer''s' AS view; SELECT look(NULL)")
    writer.execute("UPDATE lines SET n = 1 WHERE id = 10")
    writer.execute("SELECT look(NULL)")
    assert writer.notices == [f"NOTICE: the {who}'s" for who in ("writer", "owner", "writer")]


@pytest.mark.parametrize(
    "call",
    [
        "capture('orders', 'other', condition => 'pg_temp.passing(id)')",
        "alter_aggregate('orders', 'order', query => 'SELECT to_json(pg_temp.passing($1))')",
    ],
)
def test_stored_code_cannot_call_a_temporary_function(shop, call):
    shop.execute("CREATE FUNCTION pg_temp.passing(int) RETURNS boolean LANGUAGE sql STABLE RETURN true")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="it uses a temporary function"):
        shop.execute(f"SELECT outbox.{call}")
