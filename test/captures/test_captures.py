"""What captures do across sessions and servers. sql/change_order.sql and sql/truncate.sql have the rest."""

import pytest

from harness.releases import ReleasedCluster
from harness.streams import FileStream, refusal
from harness.waiting import wait_until

TABLE = "CREATE TABLE t (id int PRIMARY KEY {}, n int); INSERT INTO t VALUES (1, 0), (2, 0)"
CAPTURE = "SELECT outbox.capture('t', 't.{op}')"


def events(db):
    return db.rows("SELECT op, key::int, (payload ->> 'n')::int FROM t_t_op_outbox ORDER BY seq")


def test_truncate_deletes_rows_that_its_snapshot_does_not_show(db):
    db.execute(f"{TABLE.format('')}; {CAPTURE}")
    with db.connect() as late:
        late.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        db.execute("INSERT INTO t VALUES (3, 0)")
        late.execute("TRUNCATE t; COMMIT")
    assert events(db) == [("create", 3, 0), ("delete", 1, 0), ("delete", 2, 0), ("delete", 3, 0)]


def test_a_truncate_event_reaches_the_sink(db, folder):
    db.execute(f"{TABLE.format('')}; SELECT outbox.capture('t', 't.{{op}}', on_truncate => 'event')")
    stream = FileStream(db, folder, "{t.*}").start()
    db.execute("TRUNCATE t")
    assert [(e["type"], e["op"], e["data"]) for e in stream.events()] == [("t.truncated", "truncate", {})]


@pytest.mark.parametrize("end", ["COMMIT", "PREPARE TRANSACTION 'p'"])
def test_a_deferred_key_is_taken_after_another_session_gave_it_up(db, end):
    db.execute(f"{TABLE.format('INITIALLY DEFERRED')}; {CAPTURE}")
    with db.connect() as taker:
        taker.execute("BEGIN; INSERT INTO t VALUES (1, 1)")
        db.execute("DELETE FROM t WHERE id = 1")
        taker.execute(end)
    if end != "COMMIT":
        db.execute("COMMIT PREPARED 'p'")
    assert events(db) == [("delete", 1, 0), ("create", 1, 1)]


def test_the_statement_that_loads_the_library_is_captured_like_any_other(make_cluster):
    db = make_cluster({"shared_preload_libraries": None}).create_database()
    db.execute(f"""{TABLE.format("")}; {CAPTURE};
        CREATE FUNCTION meddle() RETURNS int
        LANGUAGE sql AS 'UPDATE t SET n = 4 WHERE id = 3 RETURNING n'""")
    for statement in ["INSERT INTO t VALUES (3, 3), (4, meddle())", "TRUNCATE t"]:
        with db.connect() as fresh:
            fresh.execute(statement)
    assert events(db) == [
        *[("create", 3, 3), ("create", 4, 4), ("update", 3, 4)],
        *[("delete", 1, 0), ("delete", 2, 0), ("delete", 3, 4), ("delete", 4, 4)],
    ]

    # As a dump of 0.1.0 makes it.
    db.execute("""CREATE OR REPLACE TRIGGER "!outbox:t.{op}:truncate" AFTER TRUNCATE ON t
                  EXECUTE FUNCTION outbox.capture_change('t.{op}');
                  INSERT INTO t VALUES (5, 5)""")
    with db.connect() as fresh:
        assert "Try again" in refusal(fresh, "TRUNCATE t")
        fresh.execute("TRUNCATE t")
    assert events(db)[-1] == ("delete", 5, 5)


PARTITIONS = """
    CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
    CREATE TABLE upper (id int NOT NULL, n int) PARTITION BY RANGE (id);
    CREATE TABLE middle PARTITION OF upper FOR VALUES FROM (10) TO (20);
    SELECT outbox.capture('t', 't.{op}'), outbox.capture('t', 'whole', on_truncate => 'event');
    ALTER TABLE t ATTACH PARTITION upper DEFAULT;
    CREATE TABLE high PARTITION OF upper DEFAULT;
    CREATE FUNCTION meddle() RETURNS trigger
    LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.t VALUES (tg_argv[0]::int); RETURN NULL; END'"""


def test_without_preloading_a_truncate_deletes_each_row_of_its_partitions_once(make_cluster):
    db = make_cluster({"shared_preload_libraries": None}).create_database()
    db.execute(PARTITIONS)

    def truncate(tables):
        """In the statement that loads the library."""
        db.execute("DELETE FROM t; INSERT INTO t VALUES (1), (11), (21)")
        db.execute("DELETE FROM t_t_op_outbox; DELETE FROM t_whole_outbox")
        with db.connect() as fresh:
            fresh.execute(f"TRUNCATE {tables}")
        return [key if op == "delete" else (op, key) for op, key, _ in events(db)]

    for tables, keys, partitions in [
        ("low", [1], ["low"]),
        ("middle", [11], ["middle"]),
        ("high", [21], ["high"]),
        ("upper", [11, 21], ["upper"]),
        ("t", [1, 11, 21], [None]),
        ("high, t", [21, 1, 11], ["high", None]),
    ]:
        assert truncate(tables) == keys
        named = "SELECT payload #>> '{partition,table}' FROM t_whole_outbox ORDER BY seq"
        assert db.column(named) == partitions

    db.execute("""CREATE TRIGGER early BEFORE TRUNCATE ON high EXECUTE FUNCTION meddle(2);
                  CREATE TRIGGER late AFTER TRUNCATE ON high EXECUTE FUNCTION meddle(3)""")
    assert truncate("t") == [1, 11, 21, ("create", 2), 2, ("create", 3)]

    fixes = "SELECT fix FROM outbox.diagnose() WHERE problem = 'missing_trigger'"
    assert db.column(fixes) == []
    db.execute(
        'DROP TRIGGER "!outbox::truncate" ON low; ALTER TABLE middle DISABLE TRIGGER "!outbox::truncate"'
    )
    [fix] = db.column(fixes)
    db.execute(fix)
    assert (db.column(fixes), truncate("low, middle")) == ([], [1, 11])

    triggered = "SELECT tgrelid::regclass::text FROM pg_trigger WHERE tgname = '!outbox::truncate'"
    db.execute("ALTER TABLE t DETACH PARTITION upper; SELECT outbox.drop_capture('t', 'whole')")
    assert db.column(triggered) == ["low"]
    db.execute("SELECT outbox.drop_capture('t', 't.{op}')")
    assert db.column(triggered) == []


def test_a_subscriber_captures_key_shifts_and_truncates(db, cluster):
    source = cluster.create_database()
    source.execute("CREATE TABLE t (id int PRIMARY KEY, n int); CREATE PUBLICATION p FOR TABLE t")
    source.execute("SELECT pg_create_logical_replication_slot('to_captured', 'pgoutput')")
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int);
        SELECT outbox.capture('t', 't.{op}', key_columns => '{n}');
        ALTER TABLE t ENABLE ALWAYS TRIGGER "!outbox:t.{op}";
        ALTER TABLE t ENABLE ALWAYS TRIGGER "!outbox:t.{op}:truncate";""")
    db.execute(f"""CREATE SUBSCRIPTION to_captured CONNECTION '{source.dsn}' PUBLICATION p
                   WITH (create_slot = false, copy_data = false)""")
    try:
        for statement in ["INSERT INTO t VALUES (1, 1), (2, 2)", "UPDATE t SET n = n + 1", "TRUNCATE t"]:
            source.execute(statement)
        wait_until(lambda: len(events(db)) == 8)
    finally:
        db.execute("DROP SUBSCRIPTION to_captured")
        source.drop()
    assert [f"{op} {key}" for op, key, _ in events(db)][2:] == [
        *["delete 1", "delete 2", "create 2", "create 3"],
        *["delete 2", "delete 3"],
    ]


def test_a_subscriber_captures_its_first_copy_and_truncated_partitions(db, cluster):
    tables = """CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
                CREATE TABLE part PARTITION OF t DEFAULT"""
    source = cluster.create_database()
    source.execute(f"{tables}; INSERT INTO t VALUES (1, 0), (2, 0); CREATE PUBLICATION p FOR TABLE t")
    source.execute("SELECT pg_create_logical_replication_slot('to_partition', 'pgoutput')")
    db.execute(f"""{tables}; {CAPTURE};
        CREATE FUNCTION meddle() RETURNS trigger
        LANGUAGE plpgsql AS 'BEGIN UPDATE public.t SET n = 1 WHERE id = 2; RETURN NULL; END';
        CREATE TRIGGER meddle AFTER INSERT ON part FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION meddle();
        ALTER TABLE part ENABLE ALWAYS TRIGGER meddle, ENABLE ALWAYS TRIGGER "!outbox:t.{{op}}";""")
    db.execute(f"""CREATE SUBSCRIPTION to_partition CONNECTION '{source.dsn}' PUBLICATION p
                   WITH (create_slot = false)""")
    try:
        wait_until(lambda: len(events(db)) == 3)
        assert events(db) == [("create", 1, 0), ("create", 2, 0), ("update", 2, 1)]

        assert db.column("SELECT problem FROM outbox.diagnose() WHERE problem LIKE '%trigger'") == []
        query = "SELECT id AS key, to_json(n) AS payload FROM t"
        publisher = f"SELECT outbox.create_publisher('p', 'p', '{query}', '2999-01-01', '1 day')"
        assert "another server commits late" in refusal(db, publisher)
        # The second and third empty it in place.
        source.execute(
            "TRUNCATE t; INSERT INTO t VALUES (3); TRUNCATE t; INSERT INTO t VALUES (4); TRUNCATE t"
        )
        wait_until(lambda: len(events(db)) >= 9)
        assert [f"{op} {key}" for op, key, _ in events(db)][3:] == [
            *["delete 1", "delete 2", "create 3", "delete 3", "create 4", "delete 4"]
        ]
    finally:
        db.execute("DROP SUBSCRIPTION to_partition")
        source.drop()


@pytest.mark.timeout(900)  # it may have to build the release
def test_a_capture_of_the_first_release_sends_truncates_once_it_is_updated():
    with ReleasedCluster("0.1.0") as cluster:
        db = cluster.create_database()
        db.execute(f"{TABLE.format('')}; {CAPTURE}")
        cluster.install_new_files()
        cluster.restart()
        db.execute("BEGIN; TRUNCATE t")
        assert (events(db), "adds no" in db.notices[-1]) == ([], True)
        db.execute("ROLLBACK")
        with db.connect() as writer:
            writer.execute("BEGIN; LOCK t IN ROW EXCLUSIVE MODE")
            db.execute("SET lock_timeout = '10s'; ALTER EXTENSION pg_outbox UPDATE")
            writer.execute("COMMIT")
        definition = "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname LIKE '%:truncate'"
        assert " BEFORE TRUNCATE " in db.value(definition)
        db.execute(f"{CAPTURE}; SELECT outbox.capture('t', 't.{{op}}', replace => true); TRUNCATE t")
        assert events(db) == [("delete", 1, 0), ("delete", 2, 0)]
