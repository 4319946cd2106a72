"""An outbox shows a table's rows only to roles that were granted it. test_privileges.py tries all others."""

import pytest

from harness import machine
from harness.streams import FileStream, call, refusal
from harness.waiting import wait_until


@pytest.fixture
def db(db):
    db.execute("""
        CREATE ROLE reader LOGIN; CREATE ROLE backup LOGIN IN ROLE pg_read_all_data;
        ALTER DEFAULT PRIVILEGES GRANT SELECT, INSERT ON TABLES TO reader;
        CREATE TABLE orders (n int PRIMARY KEY, card text)""")
    return db


def findings(db, problem):
    return db.rows("SELECT message, fix FROM outbox.diagnose() WHERE problem = %s", [problem])


def may_read(db, outbox):
    return db.value("SELECT has_table_privilege('reader', %s, 'SELECT')", [outbox])


def count_as(db, role):
    return db.connect(role).value("SELECT count(*) FROM orders_order_outbox")


def test_default_privileges_reach_only_outboxes_without_a_source(db):
    query = "SELECT n AS key, '1' AS payload FROM orders"
    assert not may_read(db, call(db, "capture", "orders", "order"))
    assert not may_read(db, call(db, "capture_aggregate", "orders", "whole"))
    assert not may_read(db, call(db, "create_publisher", "p", "report", query, "2999-01-01", "1 day"))
    assert may_read(db, call(db, "create_event_type", "note"))

    assert not may_read(db, call(db, "create_publisher", "q", "note", query, "2999-01-01", "1 day"))
    assert any("revoked SELECT on outbox public.note_outbox from reader" in n for n in db.notices)
    db.execute("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
    call(db.connect("reader"), "emit", "note", "1")

    # A grant that someone has chosen outlasts later changes.
    db.execute("""
        GRANT SELECT ON note_outbox, orders_whole_outbox TO reader; ALTER TABLE orders ALTER n TYPE bigint;
        CREATE TABLE lines (n bigint PRIMARY KEY REFERENCES orders)""")
    call(db, "alter_aggregate", "orders", "whole", children="{lines}")
    call(db, "create_publisher", "r", "note", query, "2999-01-01", "1 day")
    assert may_read(db, "note_outbox")
    assert may_read(db, "orders_whole_outbox")


def test_a_role_that_only_inserts_does_not_decide_who_reads(db):
    db.execute("""
        CREATE ROLE author LOGIN; SELECT outbox.grant_admin('author'), outbox.create_event_type('note');
        GRANT INSERT ON note_outbox TO author; INSERT INTO orders VALUES (1);
        ALTER TABLE orders OWNER TO author""")
    author = db.connect("author")
    query = "SELECT n AS key, '1' AS payload FROM orders"
    call(author, "create_publisher", "p", "note", query, "2999-01-01", "1 day")
    author.execute("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
    assert may_read(db, "note_outbox")
    assert not db.value("SELECT relrowsecurity FROM pg_class WHERE relname = 'note_outbox'")

    # The outbox's owner is told, and decides.
    for _, fix in findings(db, "outbox_exposed"):
        db.execute(fix)
    call(author, "create_publisher", "q", "note", query, "2020-01-01Z", "1 day", end_at="2020-01-02Z")
    wait_until(lambda: db.value("SELECT count(*) FROM note_outbox") == 1)
    assert not may_read(db, "note_outbox")
    assert db.connect("backup").rows("TABLE note_outbox") == []


@pytest.mark.parametrize(
    ("rule", "statement"),
    [
        ("row security", "ALTER TABLE orders ENABLE ROW LEVEL SECURITY"),
        ("column privileges", "REVOKE SELECT ON orders FROM reader; GRANT SELECT (n) ON orders TO reader"),
    ],
)
def test_a_grant_shows_every_event_and_is_named_if_it_passes_a_rule(db, rule, statement):
    db.execute("ALTER DEFAULT PRIVILEGES REVOKE ALL ON TABLES FROM reader")
    call(db, "capture", "orders", "order")
    call(db, "capture", "orders", "number", columns="{n}")
    db.execute("INSERT INTO orders VALUES (1); GRANT SELECT ON orders_order_outbox TO reader")
    assert findings(db, "outbox_exposed") == []

    db.execute(statement)
    assert count_as(db, "reader") == 1
    [(message, fix)] = findings(db, "outbox_exposed")
    assert f"role reader may read outbox public.orders_order_outbox, and so passes the {rule}" in message
    db.execute(fix)
    assert findings(db, "outbox_exposed") == []

    db.execute("GRANT SELECT ON orders_number_outbox TO PUBLIC")
    assert len(findings(db, "outbox_exposed")) == (rule == "row security")


def test_row_security_keeps_pg_read_all_data_from_the_outbox_too(db, admin, folder):
    call(db, "capture", "orders", "order")
    db.execute("INSERT INTO orders VALUES (1)")
    assert count_as(db, "backup") == 1
    machine.run(machine.program("pg_dump"), "-d", db.connect("backup").dsn)

    db.execute("ALTER TABLE orders ENABLE ROW LEVEL SECURITY; INSERT INTO orders VALUES (2)")
    assert count_as(db, "backup") == 0
    admin.execute("CREATE DATABASE restored")
    with db.cluster.database("restored") as restored:
        restored.execute("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader")
        machine.run(machine.program("pg_dump"), "-Fc", "-d", db.dsn, "-f", folder / "dump")
        machine.run(
            machine.program("pg_restore"), "--exit-on-error", "-j4", "-d", restored.dsn, folder / "dump"
        )
        assert (count_as(restored, "postgres"), count_as(restored, "backup")) == (2, 0)
        assert not may_read(restored, "orders_order_outbox")
        assert restored.value("SELECT relrowsecurity FROM pg_class WHERE relname = '_dead_letters'")

    db.execute("ALTER TABLE orders_order_outbox DISABLE ROW LEVEL SECURITY; ALTER TABLE orders ADD more int")
    assert count_as(db, "backup") == 2
    [(_, fix)] = findings(db, "outbox_exposed")
    db.execute(fix)
    assert count_as(db, "backup") == 0
    db.execute("GRANT SELECT ON orders_order_outbox TO backup")
    assert count_as(db, "backup") == 2
    db.execute("CREATE POLICY first ON orders_order_outbox USING (key = '1')")
    assert (count_as(db, "backup"), findings(db, "outbox_exposed")) == (1, [])


def test_a_stream_that_lacks_a_grant_is_named_and_catches_up(db, folder):
    db.execute("ALTER DEFAULT PRIVILEGES REVOKE ALL ON TABLES FROM reader")
    db.execute("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
    stream = FileStream(db, folder, "{order}")
    call(db, "grant_sink", "s", "reader")
    call(db, "alter_stream", "s", owner="reader")
    call(db, "capture", "orders", "order")
    db.execute("INSERT INTO orders VALUES (1)")
    [(message, fix)] = findings(db, "outbox_not_granted")
    assert 'stream "s" leaves out outbox public.orders_order_outbox' in message
    db.execute(fix)
    assert stream.start().numbers() == [1]
    assert db.rows("SELECT * FROM outbox.diagnose() WHERE problem ~ '^outbox_'") == []

    narrowing = """ALTER POLICY "!outbox:granted" ON orders_order_outbox USING (key = '1')"""
    assert "CREATE POLICY" in refusal(db, narrowing)
    db.execute("CREATE POLICY first ON orders_order_outbox USING (key = '1')")
    assert len(findings(db, "outbox_unreadable")) == 1
