"""DDL costs the same however many outboxes, captures and partitions it leaves alone. Cost is rows read."""

import pytest

from harness.streams import FileStream, call

OTHERS = """
    CREATE ROLE other; CREATE SCHEMA elsewhere; CREATE TYPE mood AS ENUM ('sad');
    CREATE TABLE elsewhere.plain (n int PRIMARY KEY, m int, mood mood);
    CREATE INDEX spare ON elsewhere.plain (m);
    CREATE POLICY open ON elsewhere.plain USING (true);
    CREATE FUNCTION elsewhere.nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE TABLE events (id int, at timestamptz, payload jsonb) PARTITION BY LIST (id);
    CREATE TABLE twin (LIKE events) PARTITION BY LIST (id);
    CREATE TABLE loose (LIKE events)"""
UNRELATED = [
    "GRANT SELECT ON elsewhere.plain TO other",
    "REVOKE SELECT ON elsewhere.plain FROM other",
    "GRANT USAGE ON SCHEMA elsewhere TO other",
    "REVOKE EXECUTE ON FUNCTION elsewhere.nothing FROM PUBLIC",
    "CREATE TABLE fresh (n int PRIMARY KEY REFERENCES elsewhere.plain)",
    "ALTER TABLE elsewhere.plain ADD added int DEFAULT 1, ALTER m TYPE bigint",
    "ALTER TABLE elsewhere.plain DROP m",
    "ALTER TABLE elsewhere.plain RENAME m TO renamed",
    "ALTER TABLE elsewhere.plain RENAME TO renamed",
    "ALTER TABLE elsewhere.plain OWNER TO other",
    "ALTER TABLE elsewhere.plain ENABLE ROW LEVEL SECURITY",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'",
    "ALTER SCHEMA elsewhere RENAME TO renamed",
    "CREATE TRIGGER t AFTER INSERT ON elsewhere.plain EXECUTE FUNCTION elsewhere.nothing()",
    "CREATE TABLE fresh PARTITION OF twin FOR VALUES IN (-1)",
    "DROP POLICY open ON elsewhere.plain",
    "DROP INDEX elsewhere.spare",
    "DROP FUNCTION elsewhere.nothing",
    "DROP SCHEMA elsewhere CASCADE",
]
NEW_PARTITIONS = [
    "CREATE TABLE fresh PARTITION OF events FOR VALUES IN (-1)",
    "ALTER TABLE events ATTACH PARTITION loose FOR VALUES IN (-1)",
]
# Fewer than the captures or the partitions that a test adds.
ALLOWANCE = 15
# capture() compares one column of each outbox or capture, to find event types of the same name, events that a
# stream parts among topics, and aggregates' queries. That is five passes, and as many again are left to
# the planner's choice for small tables.
PASSES_OF_CAPTURE = 10


def rows_read(db, statement, with_triggers):
    """From catalogs and the extension's tables. The least of a few runs, since any may fill a cache."""
    relations = db.column(
        "SELECT oid FROM pg_class WHERE relnamespace IN ('pg_catalog'::regnamespace, 'outbox'::regnamespace)"
    )
    so_far = "SELECT sum(pg_stat_get_xact_tuples_returned(relation)) FROM unnest(%s::oid[]) relation"
    disabled = [] if with_triggers else db.column("SELECT evtname FROM pg_event_trigger")
    # A bitmap scan would count the index entries that earlier runs have rolled back.
    db.execute("VACUUM (INDEX_CLEANUP ON) pg_depend, pg_trigger, pg_constraint")
    counts = []
    for _ in range(3):
        with db.connection.transaction(force_rollback=True):
            for name in disabled:
                db.execute(f"ALTER EVENT TRIGGER {name} DISABLE")
            before = db.value(so_far, [relations])
            db.execute(statement)
            counts.append(db.value(so_far, [relations]) - before)
    # Only the later ones follow a rollback of the same statement, which empties the same caches each time.
    return min(counts[1:])


def costs(db, statements):
    """What each reads beyond what the server alone does."""
    return {each: rows_read(db, each, True) - rows_read(db, each, False) for each in statements}


def assert_no_growth(few, many):
    assert {each: (few[each], many[each]) for each in few if many[each] > few[each] + ALLOWANCE} == {}


def add_partitions(db, numbers):
    for parent in ("events", "twin"):
        db.execute(
            ";".join(f"CREATE TABLE {parent}_{n} PARTITION OF {parent} FOR VALUES IN ({n})" for n in numbers)
        )


def add_captures(db, numbers):
    for n in numbers:
        db.execute(f"CREATE TABLE t{n} (id int PRIMARY KEY)")
        call(db, "capture", f"t{n}", f"e{n}", condition="id > 0")


@pytest.fixture
def db(db, folder):
    db.execute(OTHERS)
    call(db, "register_table", "events", "e", time_column="at", append_only=True, retention="1 day")
    FileStream(db, folder).start().pause()
    return db


def test_unrelated_ddl_reads_no_more_beside_many_captures_and_partitions(db):
    add_captures(db, range(1))
    add_partitions(db, range(1))
    few = costs(db, UNRELATED)
    add_captures(db, range(1, 21))
    add_partitions(db, range(1, 21))
    db.execute("ANALYZE")
    assert_no_growth(few, costs(db, UNRELATED))


def test_a_new_capture_only_skims_the_others(db):
    db.execute("CREATE TABLE fresh (id int PRIMARY KEY)")
    statement = "SELECT outbox.capture('fresh', 'fresh', condition => 'id > 0')"
    add_captures(db, range(1))
    few = rows_read(db, statement, True)
    add_captures(db, range(1, 41))
    assert rows_read(db, statement, True) - few <= 40 * PASSES_OF_CAPTURE + ALLOWANCE


def test_retention_of_a_partition_reads_nothing_of_the_others(db):
    """A paused stream leaves a request for each new partition. The plans date from before those."""
    add_partitions(db, range(1))
    db.execute("ANALYZE")
    statement = "SELECT outbox._purge('events_0'::regclass, NULL)"
    for _ in range(10):  # until the server keeps a generic plan
        db.execute(statement)
    few = rows_read(db, statement, True)
    add_partitions(db, range(1, 31))
    assert rows_read(db, statement, True) <= few + ALLOWANCE


def test_a_new_partition_costs_what_it_does_in_a_plain_table_and_a_constant(db):
    add_partitions(db, range(1))
    few = costs(db, NEW_PARTITIONS)
    add_partitions(db, range(1, 61))
    assert_no_growth(few, costs(db, NEW_PARTITIONS))
