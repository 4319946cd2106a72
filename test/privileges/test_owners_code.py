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
        for n, schema in enumerate(["pg_temp", "own"]):
            with shop.connect("writer") as writer:
                writer.execute(DOMAIN.format(schema))
                writer.execute(f"SELECT indirectly(1); INSERT INTO orders VALUES ({n})")
                assert checkers(writer) == {"writer"}, (use, schema)
                writer.execute(f"DROP DOMAIN {schema}.text; DROP FUNCTION {schema}.tell")
        assert shop.value("SELECT count(*) FROM orders_order_outbox") == 2, use
        shop.execute("""
            SELECT outbox.drop_capture('orders', 'order'); SELECT outbox.drop_event_type('order');
            DELETE FROM orders""")


@pytest.mark.smoke
@pytest.mark.parametrize("first_call", ["wanted(1)", "plpgsql_validator('wanted'::regproc)"])
def test_nor_under_the_functions_own_path(shop, first_call):
    shop.execute(SHOP.format("SET search_path = public"))
    shop.execute(USES["condition"])
    writer = shop.connect("writer")
    writer.execute(DOMAIN.format("pg_temp"))
    writer.execute(f"SELECT {first_call}; INSERT INTO orders VALUES (1), (2)")
    assert "shop" not in checkers(writer)
    assert shop.value("SELECT count(*) FROM orders_order_outbox") == 2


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
    writer.execute(DOMAIN.format("pg_temp"))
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
