"""Declarations travel in DDL: a schema-only dump has working outboxes, and nothing that sends."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import machine
from harness.streams import FileStream, call
from harness.waiting import wait_until

SHOP = """
    CREATE ROLE keeper LOGIN;
    SELECT outbox.grant_admin('keeper');
    ALTER DATABASE {name} OWNER TO keeper;
    CREATE SCHEMA draft AUTHORIZATION keeper;
    SET ROLE keeper;
    SET search_path = draft;
    CREATE TABLE purchases (id int PRIMARY KEY, state text, note text);
    CREATE TABLE items (purchase int PRIMARY KEY REFERENCES purchases);
    CREATE TABLE mail (id int, body jsonb);
    CREATE TABLE stock (id int PRIMARY KEY) PARTITION BY HASH (id);
    CREATE TABLE stock0 PARTITION OF stock FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    SELECT outbox.capture('purchases', 'placed', condition => $$ state = 'placed' $$),
           outbox.capture_aggregate('purchases', 'whole', '{{items}}'),
           outbox.capture_aggregate('purchases', 'count', '{{items}}',
                                    'SELECT to_json(count(*)) FROM items WHERE purchase = $1'),
           outbox.register_table('mail', payload_column => 'body'),
           outbox.register_cdc('stock', 'stock'),
           outbox.create_event_type('note');
    SELECT outbox.alter_event_type('note', retention => '3 days 4 hours');
    ALTER TABLE purchases ADD private text DEFAULT 'x';
    ALTER TABLE purchases RENAME note TO remark;
    ALTER TABLE purchases RENAME TO orders;
    ALTER TABLE items SET SCHEMA public;
    ALTER SCHEMA draft RENAME TO shop;
    INSERT INTO shop.orders VALUES (1, 'placed');
    RESET ROLE;
    RESET search_path;
"""
DECLARATIONS = [
    f"SELECT * FROM outbox.{view} ORDER BY event_type" for view in ("event_types", "captures", "aggregates")
]


@pytest.fixture
def db(db):
    db.execute(SHOP.format(name=db.name))
    return db


@pytest.fixture
def target(db, admin):
    admin.execute("CREATE DATABASE restored")
    with db.cluster.database("restored") as restored:
        yield restored


def dump(source, *options):
    return machine.run(machine.program("pg_dump"), "-d", source.dsn, *options)


def load(target, script):
    machine.run(machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", target.dsn, input=script)


def problems(db, severity="error"):
    return db.column("SELECT problem FROM outbox.diagnose() WHERE severity = %s", [severity])


def test_the_owner_of_a_database_dumps_its_declarations_and_no_sink(db, target, folder):
    FileStream(db, folder)
    call(db, "create_publisher", "p", "note", "SELECT 1 AS key, '1' AS payload", "2999-01-01", "1 day")
    schema = dump(db, "-U", "keeper", "--schema-only", "--no-owner", "--no-privileges", "--no-comments")
    assert str(folder) not in schema
    load(target, schema)

    assert [target.rows(query) for query in DECLARATIONS] == [db.rows(query) for query in DECLARATIONS]
    assert target.rows("SELECT name FROM outbox.sinks UNION SELECT name FROM outbox.streams") == []
    target.execute("INSERT INTO shop.orders VALUES (2, 'placed'), (3, 'new'); INSERT INTO items VALUES (2)")
    call(target, "emit", "note", {"n": 1})
    assert target.column("SELECT payload FROM shop.purchases_placed_outbox") == [
        {"id": 2, "state": "placed", "note": None}
    ]
    assert target.column("SELECT payload -> 'items' FROM shop.purchases_whole_outbox ORDER BY key") == [
        [{"purchase": 2}],
        [],
    ]
    assert target.column("SELECT payload FROM shop.purchases_count_outbox ORDER BY key") == [1, 0]
    assert (target.notices, problems(target)) == ([], [])

    assert "stray_query" in problems(target, "warning")
    FileStream(target, folder)
    assert "stray_query" in problems(target)
    call(target, "create_publisher", "p", "note", "SELECT 1 AS key, '1' AS payload", "2999-01-01", "1 day")
    assert "stray_query" not in problems(target) + problems(target, "warning")


@pytest.mark.parametrize("option", [None, "--disable-triggers"])
def test_the_data_is_loaded_afterwards(db, target, folder, option):
    FileStream(db, folder, options={"tables": {"shop.mail": {"on_error": "skip"}}})
    load(target, dump(db, "--schema-only"))
    load(
        target,
        dump(db, "--data-only", option)
        if option
        else "SET session_replication_role = replica;\n" + dump(db, "--data-only"),
    )
    for query in [*DECLARATIONS, "TABLE shop.purchases_placed_outbox", "SELECT options FROM outbox.streams"]:
        assert target.rows(query) == db.rows(query), query
    assert target.status("s")["state"] == "stopped"
    target.execute("INSERT INTO shop.orders VALUES (2, 'placed')")
    assert target.column("SELECT key FROM shop.purchases_placed_outbox ORDER BY seq") == ["1", "2"]


def test_a_restore_that_lacks_a_part_is_an_error(db, target):
    load(target, dump(db, "--schema-only", "--exclude-table=shop.purchases_placed_outbox"))
    assert problems(target) == ["stray_trigger"]
    target.execute("SELECT outbox.capture('shop.orders', 'placed')")
    assert problems(target) == []

    outbox = dump(db, "--schema-only", "--table=shop.purchases_placed_outbox")
    db.execute("SELECT outbox.drop_capture('shop.orders', 'placed'), outbox.drop_event_type('placed')")
    load(db, outbox)
    assert set(problems(db)) == {"missing_trigger"}


def test_an_aggregate_waits_for_a_query_that_is_restored_last(db, target, folder):
    """In a parallel restore, no trigger waits for the function."""
    archive, listing, restore = folder / "dump", folder / "listing", machine.program("pg_restore")
    dump(db, "-Fc", "-f", archive)
    entries = machine.run(restore, "--list", archive).splitlines()
    for is_query, expected in ((False, ["missing_query"]), (True, [])):
        listing.write_text("\n".join(e for e in entries if ("query of aggregate" in e) == is_query))
        machine.run(restore, "--exit-on-error", "--use-list", listing, "-d", target.dsn, archive)
        assert problems(target) == expected
    target.execute("INSERT INTO shop.orders VALUES (2, 'new')")
    assert target.column("SELECT payload FROM shop.purchases_count_outbox WHERE key = '2'") == [0]


def test_a_restore_without_labels_is_an_error_for_each_outbox(db, target):
    load(target, dump(db, "--schema-only", "--no-security-labels"))
    named = target.column("SELECT object FROM outbox.diagnose() WHERE problem = 'stray_trigger'")
    assert {"shop.orders", "shop.mail", "shop.note_outbox"} <= set(named)


def test_a_role_that_is_no_admin_locks_nothing_with_a_label(db):
    db.execute(
        "CREATE ROLE clerk LOGIN; CREATE TABLE own (id int PRIMARY KEY); ALTER TABLE own OWNER TO clerk"
    )
    label = db.value("SELECT label FROM pg_seclabel WHERE objoid = 'shop.stock'::regclass")
    clerk = db.connect("clerk")
    clerk.execute(f"BEGIN; SECURITY LABEL FOR pg_outbox ON TABLE own IS $label${label}$label$")
    assert "may not declare it" in clerk.notices[-1]
    db.execute("SET lock_timeout = '5s'")
    assert call(db, "create_event_type", "other") == "other_outbox"


def test_a_partition_gets_row_security_while_its_outbox_is_adopted(db, target):
    """pg_restore runs the two side by side, since they name different tables."""
    db.execute("""
        CREATE TABLE sent (id int, payload jsonb) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF sent DEFAULT;
        SELECT outbox.register_table('sent')""")
    load(target, dump(db, "--section=pre-data"))
    trigger = db.value("""SELECT pg_get_triggerdef(oid) FROM pg_trigger
                          WHERE tgrelid = 'sent'::regclass AND tgname = '!outbox::keep_deleted' """)
    restoring = "SET check_function_bodies = off; SET client_min_messages = warning; SET row_security = off"
    gate = target.connect()
    gate.execute("BEGIN; SELECT outbox._lock_configuration()")
    with ThreadPoolExecutor() as pool:
        steps = []
        for statement in (trigger, "ALTER TABLE part ENABLE ROW LEVEL SECURITY"):
            session = target.connect()
            session.execute(restoring)
            waits = f"SELECT pg_blocking_pids({session.value('SELECT pg_backend_pid()')}) <> '{{}}'"
            steps.append(pool.submit(session.execute, statement))
            wait_until(lambda waits=waits: target.value(waits))
        gate.execute("COMMIT")
        for step in steps:
            step.result()
    assert target.value("SELECT count(*) FROM outbox.event_types WHERE outbox = 'sent'::regclass") == 1


def test_captured_partitions_are_restored_in_parallel_and_alone(db, target, folder):
    db.execute("""
        CREATE TABLE t (id int) PARTITION BY LIST (id);
        CREATE TABLE a PARTITION OF t FOR VALUES IN (1);
        CREATE TABLE z PARTITION OF t DEFAULT;
        SELECT outbox.capture('t', 't')""")
    triggers = "SELECT pg_get_triggerdef(oid), tgenabled FROM pg_trigger WHERE tgname LIKE '!%' ORDER BY 1"
    dump(db, "-Fc", "-f", folder / "dump")
    machine.run(
        machine.program("pg_restore"), "--exit-on-error", "--jobs=3", "-d", target.dsn, folder / "dump"
    )
    assert target.rows(triggers) == db.rows(triggers)
    target.execute("DROP TABLE z")
    load(target, dump(db, "--table=z"))
    assert target.rows(triggers) == db.rows(triggers)
