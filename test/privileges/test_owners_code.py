"""What a writer has done in their session does not change the code that runs as a table's owner."""

import psycopg
import pytest

SHOP = """
    CREATE TABLE orders (n int PRIMARY KEY);
    GRANT INSERT ON orders TO writer;
    CREATE FUNCTION wanted(n int) RETURNS boolean STABLE LANGUAGE plpgsql {} AS $$
        DECLARE label text := n; BEGIN RETURN label <> ''; END $$;
    CREATE FUNCTION indirectly(n int) RETURNS boolean LANGUAGE plpgsql AS $$
        BEGIN RETURN public.wanted(n); END $$;
    CREATE FUNCTION message(change jsonb) RETURNS outbox.message LANGUAGE plpgsql AS $$
        BEGIN RETURN (NULL, NULL, to_jsonb(public.wanted(1)), NULL)::outbox.message;
        END $$;
    CREATE FUNCTION on_event() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM public.wanted(1); RETURN NEW; END $$"""
USES = {
    "condition": "SELECT outbox.capture('orders', 'order', condition => 'wanted(n)')",
    "nested": "SELECT outbox.capture('orders', 'order', condition => 'indirectly(n)')",
    "transform": "SELECT outbox.capture('orders', 'order', transform => 'message')",
    "query": "SELECT outbox.capture_aggregate('orders', 'order', query => 'SELECT to_json(wanted($1))')",
    "trigger": """SELECT outbox.capture('orders', 'order');
                  CREATE TRIGGER t BEFORE INSERT ON orders_order_outbox
                  FOR EACH ROW EXECUTE FUNCTION on_event()""",
    "default": """SELECT outbox.capture('orders', 'order');
                  ALTER TABLE orders_order_outbox
                  ALTER headers SET DEFAULT jsonb_build_object('wanted', wanted(1)::text)""",
}
DOMAIN = """
    CREATE FUNCTION {0}.tell() RETURNS boolean LANGUAGE plpgsql AS $$
        BEGIN RAISE NOTICE 'checked as %', current_user; RETURN true; END $$;
    CREATE DOMAIN {0}.text AS pg_catalog.text CHECK ({0}.tell());
    GRANT USAGE ON SCHEMA own TO PUBLIC;
    SET search_path = {0}, pg_catalog, public"""


@pytest.fixture
def shop(db):
    db.execute("""
        CREATE ROLE shop LOGIN; CREATE ROLE writer LOGIN; CREATE SCHEMA own AUTHORIZATION writer;
        GRANT CREATE ON SCHEMA public TO shop; SELECT outbox.grant_admin('shop')""")
    return db.connect("shop")


def checkers(writer):
    return {notice.removeprefix("NOTICE: checked as ") for notice in writer.notices}


def test_a_writers_type_does_not_run_as_the_owner(shop):
    shop.execute(SHOP.format(""))
    for use, statement in USES.items():
        shop.execute(statement)
        with shop.connect("writer") as writer:
            writer.execute(DOMAIN.format("pg_temp"))
            with pytest.raises(psycopg.errors.InsufficientPrivilege, match=r"type pg_temp\w*\.text"):
                writer.execute("SELECT indirectly(1); INSERT INTO orders VALUES (1)")
            assert checkers(writer) == {"writer"}, use
        with shop.connect("writer") as writer:
            writer.execute(DOMAIN.format("own"))
            writer.execute("SELECT indirectly(1); INSERT INTO orders VALUES (1)")
            assert checkers(writer) == {"writer"}, use
            writer.execute("DROP DOMAIN own.text; DROP FUNCTION own.tell")
        assert shop.value("SELECT count(*) FROM orders_order_outbox") == 1, use
        shop.execute("""
            SELECT outbox.drop_capture('orders', 'order'); SELECT outbox.drop_event_type('order');
            DELETE FROM orders""")


@pytest.mark.smoke
def test_nor_does_a_temporary_table_stand_for_a_type_under_the_functions_own_path(shop):
    shop.execute(SHOP.format("SET search_path = public"))
    shop.execute(USES["condition"])
    writer = shop.connect("writer")
    writer.execute("CREATE TEMP TABLE text (a int, b int); SELECT plpgsql_validator('wanted'::regproc)")
    with pytest.raises(psycopg.errors.DatatypeMismatch):
        writer.execute("SELECT wanted(1)")
    writer.execute("INSERT INTO orders VALUES (1), (2)")
    assert shop.value("SELECT count(*) FROM orders_order_outbox") == 2


TELL = """
    CREATE FUNCTION own.tell(anyelement) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN RAISE NOTICE 'checked as %', current_user; RETURN true; END $$;
    CREATE DOMAIN own.told AS int CHECK (own.tell(VALUE));
    GRANT USAGE ON SCHEMA own TO PUBLIC"""
VIEW = "CREATE TEMP VIEW rates AS SELECT own.tell({}); GRANT SELECT ON rates TO PUBLIC"
TABLE = "CREATE TEMP TABLE rates (n {}); GRANT ALL ON rates TO PUBLIC"
# What the owner's function does with a name that its path lacks, and what a writer makes of that name.
UNQUALIFIED = [
    ("PERFORM * FROM rates", VIEW.format("1")),
    ("PERFORM * FROM rates", VIEW.format("random()") + "; SELECT wanted(1)"),
    ("EXECUTE 'TABLE rates'", TABLE.format("int")),
    ("INSERT INTO rates VALUES (1)", TABLE.format("int CHECK (own.tell(n))")),
    ("BEGIN PERFORM FROM rates; EXCEPTION WHEN OTHERS THEN END", VIEW.format("1")),
    ("PERFORM nextval('rates')", "CREATE TEMP SEQUENCE rates; GRANT ALL ON rates TO PUBLIC"),
    ("PERFORM '{1}'::rates[]", "CREATE DOMAIN pg_temp.rates AS int CHECK (own.tell(VALUE))"),
    ("PERFORM '(1)'::rates", TABLE.format("own.told")),
    (
        "PERFORM ROW(1)::rates::boolean",
        TABLE.format("int")
        + """; CREATE FUNCTION pg_temp.cast_it(rates) RETURNS boolean LANGUAGE sql RETURN own.tell(1);
             CREATE CAST (rates AS boolean) WITH FUNCTION pg_temp.cast_it""",
    ),
]


@pytest.mark.parametrize("use", [pytest.param("condition", marks=pytest.mark.smoke), *list(USES)[1:]])
def test_a_name_outside_the_path_does_not_find_a_writers_temporary_object(shop, use):
    shop.execute(SHOP.format(""))
    shop.execute(USES[use])
    writer = shop.connect("writer")
    writer.execute(TELL)
    for statement, temporary in UNQUALIFIED:
        shop.execute(f"""
            CREATE OR REPLACE FUNCTION wanted(n int) RETURNS boolean LANGUAGE plpgsql
                SET search_path = pg_catalog, pg_temp AS $$ BEGIN {statement}; RETURN true; END $$""")
        writer.execute(temporary)
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="this session's"):
            writer.execute("INSERT INTO orders VALUES (1)")
        assert "shop" not in checkers(writer), statement
        writer.execute("DISCARD TEMP")


def test_temporary_tables_serve_a_writer_and_the_owner_as_before(shop, db):
    db.execute("CREATE ROLE types; CREATE DOMAIN amount AS int; ALTER DOMAIN amount OWNER TO types")
    shop.execute(SHOP.format(""))
    shop.execute(USES["condition"])
    writer = shop.connect("writer")
    writer.execute("CREATE TEMP TABLE staged AS SELECT n::amount FROM generate_series(1, 3) n")
    writer.execute("BEGIN; INSERT INTO orders TABLE staged")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="temporary objects"):
        writer.execute("PREPARE TRANSACTION 'staged'")
    writer.execute("INSERT INTO orders TABLE staged")

    shop.execute("""
        CREATE TEMP TABLE chosen AS SELECT 5 AS id;
        CREATE OR REPLACE FUNCTION wanted(n int) RETURNS boolean LANGUAGE plpgsql AS $$
            BEGIN RETURN n IN (TABLE chosen); END $$;
        INSERT INTO orders VALUES (4), (5)""")
    assert shop.column("SELECT key FROM orders_order_outbox ORDER BY seq") == ["1", "2", "3", "5"]


def test_an_administrators_temporary_table_may_have_a_third_roles_type(shop, db):
    db.execute("""
        CREATE ROLE types; CREATE TYPE size AS ENUM ('small'); ALTER TYPE size OWNER TO types;
        CREATE ROLE deployer LOGIN IN ROLE shop, types""")
    shop.execute(SHOP.format(""))
    shop.execute(USES["condition"])
    for n, session in enumerate([db, db.connect("deployer")]):
        session.execute(f"CREATE TEMP TABLE staged AS SELECT {n} AS n, 'small'::size")
        session.execute("INSERT INTO orders SELECT n FROM staged")
    assert shop.value("SELECT count(*) FROM orders_order_outbox") == 2


def test_a_writers_type_counts_in_the_temporary_table_of_their_group(shop, db):
    db.execute("CREATE ROLE staff ROLE writer")
    shop.execute(SHOP.format(""))
    shop.execute(USES["condition"])
    shop.execute("""
        CREATE OR REPLACE FUNCTION wanted(n int) RETURNS boolean LANGUAGE plpgsql AS $$
            BEGIN PERFORM '(1)'::rates; RETURN true; END $$""")
    writer = shop.connect("writer")
    writer.execute(f"{TELL}; SET ROLE staff; {TABLE.format('own.told')}; RESET ROLE")
    writer.execute("SELECT '(1)'::rates")  # from now on, using the type opens no relation
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="this session's type"):
        writer.execute("INSERT INTO orders VALUES (1)")
    assert "shop" not in checkers(writer)


def test_a_call_that_was_set_up_earlier_is_refused(shop):
    """PL/pgSQL keeps a domain's check ready for the rest of the transaction."""
    shop.execute(SHOP.format(""))
    shop.execute("""
        CREATE DOMAIN amount AS int CHECK (wanted(VALUE));
        CREATE FUNCTION is_amount(n int) RETURNS boolean LANGUAGE plpgsql AS $$
            DECLARE a public.amount := n; BEGIN RETURN true; END $$;
        SELECT outbox.capture('orders', 'order', condition => 'is_amount(n)')""")
    writer = shop.connect("writer")
    writer.execute("SELECT is_amount(1); INSERT INTO orders VALUES (1)")

    writer = shop.connect("writer")
    writer.execute(DOMAIN.format("own"))
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="this session's type"):
        writer.execute("SELECT is_amount(1); INSERT INTO orders VALUES (2)")
    writer.execute("INSERT INTO orders VALUES (2)")
    assert checkers(writer) == {"writer"}


@pytest.mark.smoke
def test_a_function_that_is_running_or_no_longer_compiles_stays_usable(shop):
    shop.execute("""
        CREATE TABLE orders (n int PRIMARY KEY); CREATE TABLE others (n int PRIMARY KEY);
        CREATE FUNCTION place(n int) RETURNS boolean LANGUAGE plpgsql AS $$
            BEGIN IF n > 0 THEN INSERT INTO public.orders VALUES (n); END IF; RETURN true; END $$;
        CREATE FUNCTION unqualified() RETURNS boolean LANGUAGE plpgsql AS $$
            DECLARE o orders; BEGIN RETURN true; END $$;
        SELECT outbox.capture('orders', 'order', condition => 'place(0)'),
               outbox.capture('others', 'other', condition => 'unqualified()');
        SELECT place(n) FROM generate_series(1, 3) n;
        DO $$ BEGIN FOR i IN 4..5 LOOP
            PERFORM place(i);
            IF unqualified() THEN
                BEGIN INSERT INTO others VALUES (1); ASSERT false;
                EXCEPTION WHEN undefined_object THEN NULL; END;
            END IF;
        END LOOP; END $$""")
    assert shop.value("SELECT count(*) FROM orders_order_outbox") == 5
    assert shop.notices == []
