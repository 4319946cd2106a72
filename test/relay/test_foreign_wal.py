"""The relay passes over other tables' WAL, and sends just what it would have sent anyway."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from harness.cluster import Cluster
from harness.streams import FileStream, call
from harness.waiting import wait_until

SEEDS = range(int(os.environ.get("FOREIGN_WAL_SEEDS", "3")))
LEAVES = ["plain_a", "plain_b", "part_1", "part_2", "part_3"]
TABLES = """
    CREATE SEQUENCE ids;
    CREATE TABLE parted (id bigint DEFAULT nextval('ids'), part int, payload jsonb, PRIMARY KEY (id, part))
        PARTITION BY LIST (part);
    CREATE FUNCTION body(size int) RETURNS jsonb LANGUAGE sql
        RETURN to_jsonb((SELECT string_agg(md5(n::text), '') FROM generate_series(1, size) n));
"""
TOASTED = 200


@pytest.fixture(scope="module")
def cluster():
    settings = {"logical_decoding_work_mem": "64kB", "autovacuum": "off", "outbox.horizon_interval": "20ms"}
    with Cluster(settings) as own:
        yield own
        assert not own.crashes()


@pytest.fixture
def db(db):
    db.execute(TABLES)
    for leaf in LEAVES:
        db.execute(f"CREATE TABLE {leaf} (LIKE parted INCLUDING ALL)")
    for table in ["parted", *LEAVES]:
        db.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
    db.execute("ALTER TABLE parted ATTACH PARTITION part_1 FOR VALUES IN (1)")
    db.execute(register("parted"))
    db.execute(register("plain_a"))
    db.execute("CREATE TABLE mirrored (LIKE parted INCLUDING ALL)")
    call(db, "register_cdc", "mirrored", "mirrored")
    yield db
    db.cluster.reload({"outbox.skip_foreign_wal": None})


def register(table, operations="insert,update"):
    settings = f"operations => '{{{operations}}}', replace => true"
    return f"SELECT outbox.register_table('{table}', '{table}', {settings})"


def insert(table, rows=1, size=1):
    part = table[-1] if table.startswith("part_") else 1
    return f"INSERT INTO {table} (part, payload) SELECT {part}, body({size}) FROM generate_series(1, {rows})"


def slot_statistic(stream, name):
    """Once the relay has gone, because it reports when it ends."""
    query = f"SELECT {name} FROM pg_stat_replication_slots WHERE slot_name = %s"
    return stream.db.value(query, [stream.status()["slot_name"]])


def drain(stream, skipping):
    stream.db.cluster.reload({"outbox.skip_foreign_wal": skipping})
    stream.resume()
    events = stream.events()
    stream.pause()
    return [(event["id"], event["type"], event["op"], event["data"], wal_position(event)) for event in events]


def wal_position(event):
    """None for an event of a catch-up, whose position depends on where its stream's slot stood."""
    return event["sequence"] if event["sequence"].split("-")[1] < "8000000000" else None


def paused_stream(db, folder, name, event_types="{*}"):
    stream = FileStream(db, folder, event_types, name=name).start()
    stream.pause()
    return stream


class Writer:
    """A session that does one random thing at a time, and gives way where it would have to wait."""

    def __init__(self, db, chance, alters):
        self.db = db.connect()
        self.db.execute("SET lock_timeout = '5ms'")
        self.chance = chance
        self.alters = alters
        self.depth = 0

    @property
    def is_open(self):
        return self.db.connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE

    def step(self):
        if not self.is_open:
            self.begin()
        elif self.chance.random() < (0.2 if self.alters else 0.03):
            self.end()
        elif self.chance.random() < 0.1 and self.depth > 0:
            # With whatever was released into it, or is still open inside it.
            self.depth = self.chance.randrange(self.depth)
            undo = self.chance.choice([f"ROLLBACK TO s{self.depth};", ""])
            self.db.execute(f"{undo} RELEASE s{self.depth}")
        elif self.chance.random() < 0.3 and self.alters:
            try:
                self.write()
            except psycopg.Error:
                self.db.execute("ROLLBACK")
        else:
            self.work_in_savepoint()

    def work_in_savepoint(self):
        name = f"s{self.depth}"
        self.db.execute(f"SAVEPOINT {name}")
        try:
            self.alter() if self.alters and self.chance.random() < 0.3 else self.write()
            ending = self.chance.choice(
                [f"RELEASE {name}", f"RELEASE {name}", "SELECT", f"ROLLBACK TO {name}"]
            )
        except psycopg.Error:
            ending = f"ROLLBACK TO {name}"
        self.db.execute(ending)
        self.depth += not ending.startswith("RELEASE")

    def begin(self):
        table = self.chance.choice([*LEAVES, "pg_class", "pg_depend", "pg_inherits", "outbox._outboxes"])
        if self.alters and self.chance.random() < 0.4:
            with suppress(psycopg.Error):
                self.db.execute(self.chance.choice([f"VACUUM FULL {table}", f"VACUUM {table}"]))
        self.db.execute("BEGIN")
        self.depth = 0

    def end(self):
        two_phases = ["PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'"]
        for statement in self.chance.choice([["COMMIT"], ["COMMIT"], two_phases, ["ROLLBACK"]]):
            self.db.execute(statement)

    def write(self):
        table = self.chance.choice([*LEAVES, "parted", "mirrored"])
        part = table[-1] if table.startswith("part_") else 1
        size = self.chance.choice([1, TOASTED])
        last = f"(SELECT max(id) FROM {table})"
        kind = self.chance.randrange(9)
        if kind == 0:
            with self.db.connection.cursor().copy(f"COPY {table} (part, payload) FROM STDIN") as copy:
                for _ in range(3):
                    copy.write_row([part, f'"{self.chance.randbytes(16 * size).hex()}"'])
            return
        self.db.execute(
            [
                insert(table, self.chance.randrange(1, 30), size),
                insert(table, 2, size) + " ON CONFLICT DO NOTHING",
                f"INSERT INTO {table} VALUES (coalesce({last}, 0), {part}, body({size}))"
                " ON CONFLICT (id, part) DO UPDATE SET payload = excluded.payload",
                f"UPDATE {table} SET payload = body({size}) WHERE id = {last}",
                f"DELETE FROM {table} WHERE id = {last}",
                # A new key takes two positions.
                f"UPDATE mirrored SET id = nextval('ids'), payload = body({size}) WHERE id % 5 = 0",
                # It fails after its TOAST chunks and its row are written.
                f"DO $$ BEGIN INSERT INTO {table} SELECT id, part, body({size}) FROM {table} LIMIT 1"
                "; EXCEPTION WHEN unique_violation THEN END $$",
                "SELECT pg_logical_emit_message(true, '', 'ordinals')",
            ][kind - 1]
        )

    def alter(self):
        leaf, part = self.chance.choice(LEAVES), self.chance.randint(1, 3)
        self.db.execute(
            self.chance.choice(
                [
                    register(leaf),
                    register(leaf),
                    register(leaf, "insert"),
                    "TRUNCATE mirrored",
                    f"ALTER TABLE {leaf} ADD passing int DEFAULT random(); ALTER TABLE {leaf} DROP passing",
                    f"SELECT outbox.unregister('{leaf}', force => true)",
                    f"ALTER TABLE parted ATTACH PARTITION part_{part} FOR VALUES IN ({part})",
                    f"ALTER TABLE parted ATTACH PARTITION part_{part} FOR VALUES IN ({part})",
                    f"ALTER TABLE parted DETACH PARTITION part_{part}",
                    f"CLUSTER {leaf} USING {leaf}_pkey",
                    f"ALTER TABLE {leaf} ALTER payload TYPE jsonb USING payload::text::jsonb",
                    f"TRUNCATE {leaf}",
                    "CREATE TABLE passing AS SELECT body(200); DROP TABLE passing",
                ]
            )
        )
        self.write()


@pytest.mark.smoke
@pytest.mark.parametrize("seed", SEEDS)
def test_random_work_gives_the_same_events_with_and_without_skipping(db, folder, seed):
    chance = random.Random(seed)
    skipping, reference = paused_stream(db, folder, "skipping"), paused_stream(db, folder, "reference")
    carried = {"parted", "plain_b", "part_2"} if seed % 2 else {"plain_a", "mirrored"}
    narrow = paused_stream(db, folder, "narrow", sorted(carried))
    live = FileStream(db, folder, name="live").start()
    altering = [Writer(db, chance, alters=True) for _ in range(2)]
    # Its transactions outlast a round, so that a relay starts again in the middle of them.
    lasting = Writer(db, chance, alters=False)

    for _ in range(3):
        for _ in range(150):
            chance.choices([*altering, lasting], [5, 5, 1])[0].step()
        for writer in altering:
            if writer.is_open:
                writer.end()
        expected = drain(reference, skipping=False)
        assert drain(skipping, skipping=True) == expected
        # Also with the same positions, which count the events that it has skipped.
        assert [event for event in drain(narrow, skipping=True) if event[4]] == [
            event for event in expected if event[4] and event[1] in carried
        ]

    assert len(expected) > 50
    assert {event[0] for event in expected} <= {event["id"] for event in live.events()}
    assert slot_statistic(skipping, "total_bytes") < slot_statistic(reference, "total_bytes")


def test_a_large_foreign_transaction_spills_only_without_skipping(db, folder):
    skipping, reference = paused_stream(db, folder, "skipping"), paused_stream(db, folder, "reference")
    db.execute(f"""
        BEGIN;
        {insert("plain_b", 2000)};
        {insert("plain_a", 1, TOASTED)};
        SAVEPOINT s;
        {insert("plain_b", 100, TOASTED)};
        UPDATE plain_b SET part = 2;
        DELETE FROM plain_b;
        {insert("part_1")};
        COMMIT""")

    expected = drain(reference, skipping=False)
    assert drain(skipping, skipping=True) == expected
    assert [len(event[3]) for event in expected] == [32 * TOASTED, 32]
    wait_until(lambda: slot_statistic(reference, "spill_bytes") > 1_000_000)
    assert slot_statistic(skipping, "spill_bytes") == 0


def test_without_skipping_the_reorder_buffer_holds_what_it_does_for_any_consumer(db, folder):
    stream = paused_stream(db, folder, "s")
    db.execute("SELECT pg_create_logical_replication_slot('plain', 'test_decoding', temporary => true)")
    db.execute(f"""
        BEGIN;
        {insert("plain_a", 1000)};
        SELECT pg_logical_emit_message(true, '', 'ordinals');
        SAVEPOINT s;
        {insert("plain_b", 1000)};
        SELECT pg_logical_emit_message(true, 'theirs', repeat('x', 200000));
        COMMIT""")
    db.execute("SELECT count(*) FROM pg_logical_slot_get_binary_changes('plain', NULL, NULL)")
    spilled = db.value("SELECT spill_bytes FROM pg_stat_replication_slots WHERE slot_name = 'plain'")
    db.execute("SELECT pg_drop_replication_slot('plain')")

    assert len(drain(stream, skipping=False)) == 1000
    wait_until(lambda: slot_statistic(stream, "spill_bytes") > 0)
    assert slot_statistic(stream, "spill_bytes") == spilled > 200_000


def test_without_skipping_a_transactions_dead_letters_are_stored_in_parts(db, folder):
    db.cluster.reload({"outbox.skip_foreign_wal": False})
    db.execute("CREATE TABLE texts (id int, payload text); SELECT outbox.register_table('texts')")
    stream = FileStream(db, folder, "{texts}", on_error="dead_letter").start()
    first_relay = stream.status()["relay_pid"]
    db.execute("""
        INSERT INTO texts SELECT n, CASE WHEN n % 6000 = 0 THEN '1' ELSE 'no JSON' END
        FROM generate_series(1, 12000) n""")

    assert [event["id"] for event in stream.events()] == ["6000", "12000"]
    assert db.rows("SELECT count(*), max(attempts) FROM outbox.dead_letters") == [(11998, 1)]
    assert stream.status()["relay_pid"] != first_relay


SPILLS = {
    "upserts": f"""
        {insert("plain_b", 500, TOASTED)} ON CONFLICT DO NOTHING;
        INSERT INTO plain_b SELECT id, part, body(20) FROM plain_b
        ON CONFLICT (id, part) DO UPDATE SET part = 2""",
    "an outbox that is not carried": f"{insert('part_1', 2000)}; {insert('part_1', 50, TOASTED)}",
    "after DDL": f"ALTER TABLE plain_b ADD note text; {insert('plain_b', 2000)}",
    "after DDL on an outbox": f"ALTER TABLE plain_a ADD note text; {insert('plain_b', 2000)}",
    "a new table": "CREATE TABLE fresh AS SELECT n, body(200) FROM generate_series(1, 200) n",
    "a reloaded table": f"TRUNCATE plain_b; {insert('plain_b', 2000)}",
    "a rewritten outbox": f"{insert('part_1', 2000)}; ALTER TABLE parted ADD dice int DEFAULT random()",
    "a table before it is registered": f"{insert('plain_b', 2000)}; {register('plain_b')}",
    "a savepoint that is rolled back": f"SAVEPOINT s; {insert('plain_a', 2000)}; ROLLBACK TO s",
    "logical messages": "SELECT pg_logical_emit_message(true, 'theirs', repeat('x', 200000))",
}


@pytest.mark.parametrize("work", SPILLS)
def test_nothing_spills_that_is_not_to_be_sent(db, folder, work):
    stream = paused_stream(db, folder, "s", "{plain_a}")
    db.execute(f"BEGIN; {insert('plain_a')}; {SPILLS[work]}; {insert('plain_a', size=2)}; COMMIT")

    assert [len(event[3]) for event in drain(stream, skipping=True)] == [32, 64]
    wait_until(lambda: slot_statistic(stream, "total_bytes") > 0)
    assert slot_statistic(stream, "spill_bytes") == 0


def test_nothing_spills_when_a_restart_reads_delivered_wal_again(db, folder):
    stream = FileStream(db, folder).start()
    with db.connect() as lasting:
        lasting.execute(f"BEGIN; {insert('plain_b')}")
        db.execute(f"{insert('plain_a', 2000)}; {insert('plain_b', 2000)}")
        stream.events()
        stream.pause()
        db.execute("SELECT pg_stat_reset_replication_slot(%s)", [stream.status()["slot_name"]])
        db.execute(insert("plain_a"))

        assert len(drain(stream, skipping=True)) == 2001
    wait_until(lambda: slot_statistic(stream, "total_bytes") > 0)
    assert slot_statistic(stream, "spill_bytes") == 0


@pytest.mark.parametrize("by", ["GRANT", "alter_stream"])
def test_an_outbox_that_is_gained_during_a_transaction_gets_its_events(db, folder, by):
    everything = FileStream(db, folder, name="everything").start()
    stream = FileStream(db, folder, "{*}" if by == "GRANT" else "{parted}").start()
    if by == "GRANT":
        db.execute(f"CREATE ROLE reader_{db.name}; GRANT SELECT ON parted TO reader_{db.name}")
        call(db, "grant_sink", "s", f"reader_{db.name}")
        call(db, "alter_stream", "s", owner=f"reader_{db.name}")
        stream.resume()
    writer = db.connect()
    # Only the WAL has these events.
    writer.execute(f"BEGIN; {insert('plain_a', 2, TOASTED)}; DELETE FROM plain_a; {insert('part_1')}")
    db.execute(insert("plain_b"))
    assert stream.events() == []

    if by == "GRANT":
        db.execute(f"GRANT SELECT ON plain_a TO reader_{db.name}")
    else:
        call(db, "alter_stream", "s", event_types=["*"])
    stream.start()
    writer.execute("COMMIT")
    assert len(stream.events()) == 3
    assert stream.events() == everything.events()


@pytest.mark.parametrize("table", ["plain_a", "plain_b", "part_1"])
@pytest.mark.parametrize("savepoint", ["", "SAVEPOINT s;"])
def test_an_upsert_that_loses_a_race_leaves_nothing_behind(db, folder, table, savepoint):
    # Indexes are filled in the order of their making, after the row has been written.
    db.execute(f"""
        CREATE FUNCTION held(id bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN id; END';
        CREATE INDEX ON {table} (held(id));
        CREATE UNIQUE INDEX ON {table} (part)""")
    skipping = paused_stream(db, folder, "skipping", "{plain_a}")
    reference = paused_stream(db, folder, "reference", "{plain_a}")
    db.execute("SELECT pg_advisory_lock(1)")
    upsert = f"{insert(table, size=TOASTED)} ON CONFLICT (part) DO NOTHING"
    # A delete is the change that TOAST chunks without their row would break.
    afterwards = "DELETE FROM plain_a; INSERT INTO plain_a VALUES (-1, 2, '0')"
    with ThreadPoolExecutor() as pool:
        loser = pool.submit(db.connect().execute, f"BEGIN; {savepoint} {upsert}; {afterwards}; COMMIT")
        try:
            wait_until(
                lambda: db.value("SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
            )
            db.execute(insert(table))
        finally:
            db.execute("SELECT pg_advisory_unlock(1)")
        loser.result()

    expected = drain(reference, skipping=False)
    assert drain(skipping, skipping=True) == expected
    assert [event[0] for event in expected] == (["2", "-1"] if table == "plain_a" else ["-1"])


@pytest.mark.smoke
@pytest.mark.parametrize("skipping", [True, False])
def test_a_large_rollback_with_ddl_in_a_savepoint_does_not_stop_decoding(db, folder, skipping):
    stream = paused_stream(db, folder, "s")
    early = f"{insert('plain_a', 300)}; SAVEPOINT s; CREATE TABLE passing (n int); RELEASE s"
    db.execute(f"BEGIN; {early}; {'GRANT SELECT ON passing TO PUBLIC;' * 100} ROLLBACK")
    db.execute(insert("plain_a", size=2))

    assert [len(event[3]) for event in drain(stream, skipping)] == [64]


def test_a_table_that_a_savepoint_attaches_is_not_skipped_in_the_next(db, folder):
    stream = paused_stream(db, folder, "s")
    db.execute(f"{insert('part_2')}; DELETE FROM part_2")
    db.execute(f"""
        BEGIN;
        SAVEPOINT a;
        ALTER TABLE parted ATTACH PARTITION part_2 FOR VALUES IN (2);
        RELEASE a;
        SAVEPOINT b;
        {insert("part_2", size=2)};
        DELETE FROM part_2;
        COMMIT""")

    assert [len(event[3]) for event in drain(stream, skipping=True)] == [64]


def test_a_partition_detached_since_keeps_its_events(db, folder):
    stream = paused_stream(db, folder, "s")
    db.execute(insert("part_1", size=TOASTED))
    db.execute("ALTER TABLE parted DETACH PARTITION part_1 CONCURRENTLY")
    db.execute(insert("part_1"))

    assert [len(event[3]) for event in drain(stream, skipping=True)] == [32 * TOASTED]


@pytest.mark.parametrize("through", ["register_table", "capture"])
def test_a_partition_that_is_being_detached_keeps_its_events(db, folder, through):
    if through == "capture":
        db.execute("SELECT outbox.unregister('parted', force => true), outbox.capture('parted', 'e')")
    stream = paused_stream(db, folder, "s")
    writer, detacher = db.connect(), db.connect()
    writer.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM parted")
    with ThreadPoolExecutor() as pool:
        detached = pool.submit(detacher.execute, "ALTER TABLE parted DETACH PARTITION part_1 CONCURRENTLY")
        try:
            wait_until(lambda: db.value("SELECT bool_or(inhdetachpending) FROM pg_inherits"))
            # Its snapshot is older than the detaching, so the row still goes to that partition.
            writer.execute(insert("parted", size=TOASTED))
        finally:
            writer.execute("COMMIT")
        detached.result()

    [event] = drain(stream, skipping=True)
    assert db.value("SELECT payload FROM part_1") in str(event[3])


def test_a_restart_keeps_a_savepoint_that_began_its_transaction(db, folder):
    """Only the savepoint's first record names its transaction, and that may come long before its changes."""
    db.execute("""
        CREATE TABLE carried (id int, payload jsonb); CREATE TABLE other (LIKE carried);
        CREATE TABLE contested AS SELECT 1 AS n;
        SELECT outbox.register_table('carried'), outbox.register_table('other')""")
    stream = FileStream(db, folder, "{carried}").start()

    def let_the_slot_advance():
        for _ in range(4):
            db.execute("INSERT INTO carried VALUES (0, '0')")
            stream.start().pause()
            stream.resume()

    with db.connect() as writer, ThreadPoolExecutor(1) as pool:
        with db.connect() as blocker:
            blocker.execute("BEGIN; UPDATE contested SET n = 2")
            waiting = pool.submit(writer.execute, "BEGIN; SAVEPOINT s; UPDATE contested SET n = 3")
            wait_until(lambda: db.value("SELECT true FROM pg_locks WHERE NOT granted"))
            let_the_slot_advance()
        waiting.result()
        writer.execute("INSERT INTO other VALUES (1, '1'); INSERT INTO carried VALUES (1, '1')")
        let_the_slot_advance()
        writer.execute("COMMIT")
    assert "1" in [event["id"] for event in stream.events()]
