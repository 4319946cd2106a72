"""A backfill emits each existing row once, and never behind a newer change of it."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from harness import machine
from harness.jobs import Gate, wait_for_row
from harness.streams import FileStream, call
from harness.waiting import wait_until


def create_items(db, count, partitioned=False):
    db.execute(f"CREATE TABLE items (id int PRIMARY KEY, n int) {'PARTITION BY HASH (id)' * partitioned}")
    for i in range(2 * partitioned):
        db.execute(f"CREATE TABLE items{i} PARTITION OF items FOR VALUES WITH (MODULUS 2, REMAINDER {i})")
    db.execute("INSERT INTO items SELECT id, 0 FROM generate_series(1, %s::int) id", [count])
    call(db, "capture", "items", "item")


def finish(db, table="items"):
    return wait_for_row(db, "backfills", f"relation = '{table}'::regclass AND state = 'done'")


def snapshot_keys(db):
    return db.column("SELECT key::int FROM items_item_outbox WHERE op = 'snapshot' ORDER BY seq")


def assert_consumer_has_the_table(db, stream):
    copy = {}
    for event in stream.events():
        if event["op"] == "delete":
            copy.pop(event["partitionkey"], None)
        else:
            copy[event["partitionkey"]] = event["data"]
    assert copy == dict(db.rows("SELECT id::text, to_jsonb(items) FROM items"))


def stop_at_row(db, row, **settings):
    """Start a backfill in chunks of ten, and return when it is about to lock `row`."""
    gate = Gate(db)
    call(
        db,
        "backfill",
        "items",
        "item",
        f"CASE id WHEN {row} THEN gate() ELSE true END",
        chunk_size=10,
        **settings,
    )
    gate.wait_for_arrival()
    return gate


KEYS = {
    "composite": ('a int, "B b" text', '"B b", a', "n / 2, (ARRAY['', 'it''s', 'NULL', '{\"}'])[n % 4 + 1]"),
    "floats": ("a float8, b timestamptz", "a, b", "1 + n / 3 * 2.3e-16::float8, now() + n * interval '1us'"),
    "padded": ("a char(5), b bit(8), c bytea", "a, b, c", "n / 9, (n / 3)::bit(8), int4send(n)"),
    "caseless": ("a citext", "a", "chr(CASE n % 2 WHEN 0 THEN 64 ELSE 96 END + n)"),
    "mixed": ("a int, b citext, c mood", "a, b, c", "n / 9, chr(64 + n % 2 * 32 + n), 'ok'"),
    "enum": ("a mood, b interval", "a, b", "(enum_range(NULL::moods))[n % 2 + 1], n * interval '-1 day 1s'"),
}


@pytest.mark.smoke
def test_many_tables_with_any_key_are_each_emitted_once(db):
    db.execute("CREATE EXTENSION citext; CREATE TYPE moods AS ENUM ('sad', 'ok'); CREATE DOMAIN mood moods")
    db.execute(f'ALTER DATABASE "{db.name}" SET extra_float_digits = -5')
    db.execute(f'ALTER DATABASE "{db.name}" SET IntervalStyle = sql_standard')
    for table, (columns, key, values) in KEYS.items():
        db.execute(f"""
            CREATE TABLE {table} (n int, {columns}, PRIMARY KEY ({key}));
            INSERT INTO {table} SELECT n, {values} FROM generate_series(1, 25) n;
            SELECT outbox.capture('{table}', 'row'),
                   outbox.backfill('{table}', 'row', 'n <> 7', chunk_size => 4)""")
    for table, (_, key, _) in KEYS.items():
        state = finish(db, table)
        assert [state[name] for name in ["rows_done", "rows_total", "percent", "events"]] == [25, 25, 100, 24]
        emitted = db.column(f"SELECT (payload ->> 'n')::int FROM {table}_row_outbox ORDER BY seq")
        assert emitted == db.column(f"SELECT n FROM {table} WHERE n <> 7 ORDER BY {key}"), table


@pytest.mark.parametrize("kind", ["capture", "capture_aggregate"])
def test_a_condition_follows_the_collation_of_the_key(db, icu, kind):
    db.execute("""
        CREATE TABLE words (word text COLLATE "en-x-icu" PRIMARY KEY);
        INSERT INTO words SELECT chr(a + n) FROM generate_series(0, 19) n, unnest('{65,97}'::int[]) a
    """)
    call(db, kind, "words", "word")
    call(db, "backfill", "words", "word", condition="word <> 'a'")
    finish(db, "words")
    assert db.value("SELECT count(DISTINCT key) FROM words_word_outbox") == 39


def test_a_key_with_types_from_two_schemas_is_not_read_again_for_each_chunk(db):
    db.execute("""
        CREATE EXTENSION citext;
        CREATE TABLE items (a int, b citext, c int, PRIMARY KEY (a, b, c));
        INSERT INTO items SELECT n / 1000, n / 300, n FROM generate_series(0, 1999) n;
        SELECT outbox.capture('items', 'item')""")
    with db.connection.transaction():
        call(db, "backfill", "items", "item", chunk_size=30)
        reads = "SELECT pg_stat_get_xact_tuples_returned('public.items_pkey'::regclass)"
        before = db.value(reads)
        db.execute("SET LOCAL search_path = pg_catalog")
        while db.value("SELECT outbox._claim_job(id) FROM outbox._jobs"):
            db.execute("SELECT outbox._run_job(id) FROM outbox._jobs")
        assert db.value(reads) - before < 10 * 2000
    emitted = db.column("SELECT (payload ->> 'c')::int FROM items_item_outbox ORDER BY seq")
    assert emitted == db.column("SELECT c FROM items ORDER BY a, b, c")


def test_captures_and_aggregates_can_ask_for_one(db):
    db.execute("""
        CREATE TABLE empty (id int PRIMARY KEY);
        CREATE TABLE orders (id int PRIMARY KEY, is_gone boolean);
        CREATE TABLE lines (id int PRIMARY KEY, order_id int REFERENCES orders);
        INSERT INTO orders VALUES (1, false), (2, true); INSERT INTO lines VALUES (5, 1);
        SELECT outbox.capture('empty', 'e', backfill => true),
               outbox.capture_aggregate('orders', 'o', '{lines}', deleted_when => 'is_gone',
                                        backfill => true)""")
    assert finish(db, "empty")["events"] == 0
    finish(db, "orders")
    document = {"id": 1, "is_gone": False, "lines": [{"id": 5, "order_id": 1}]}
    assert db.rows("SELECT op, payload FROM orders_o_outbox") == [("snapshot", document)]
    call(db, "backfill", "orders", "o")
    assert finish(db, "orders")["events"] == 1
    call(db, "backfill", "orders", "o", restart=True)
    finish(db, "orders")
    assert db.value("SELECT count(*) FROM orders_o_outbox") == 2


def test_it_keeps_to_its_rate(db):
    create_items(db, 120)
    call(db, "backfill", "items", "item", rows_per_second=100)
    state = finish(db)
    assert state["finished_at"] - state["started_at"] >= timedelta(seconds=1)
    assert snapshot_keys(db) == list(range(1, 121))


@pytest.mark.parametrize("partitioned", [False, True])
def test_rows_that_change_under_a_chunk_or_cross_the_cursor(db, folder, partitioned):
    create_items(db, 40, partitioned)
    stream = FileStream(db, folder).start()
    gate = stop_at_row(db, 11)
    # The chunk has its bounds and its snapshot, and has locked nothing.
    db.execute("""
        UPDATE items SET n = 1 WHERE id IN (2, 12, 22); DELETE FROM items WHERE id IN (3, 13, 23);
        UPDATE items SET id = 23 WHERE id = 4;  UPDATE items SET id = 3 WHERE id = 24;
        UPDATE items SET id = 24 WHERE id = 14; UPDATE items SET id = 99 WHERE id = 15;
        UPDATE items SET id = 0 WHERE id = 16;  UPDATE items SET id = 98 WHERE id = 40""")
    gate.open()
    finish(db)
    keys = snapshot_keys(db)
    assert keys == sorted(set(keys))
    assert_consumer_has_the_table(db, stream)


def test_it_waits_for_a_locked_row_without_holding_others(db, folder):
    create_items(db, 40)
    stream = FileStream(db, folder).start()
    writer = db.connect()
    writer.execute("BEGIN; UPDATE items SET n = 1 WHERE id = 30")
    call(db, "backfill", "items", "item")
    wait_for_row(db, "backfills", "rows_done = 29 AND waiting_for = 'a lock'")
    # Had it kept the rows before, this would be a deadlock.
    writer.execute("SELECT FROM items FOR UPDATE NOWAIT; UPDATE items SET n = 2; ALTER TABLE items ADD x int")
    writer.execute("ALTER TABLE items DROP x; COMMIT")
    finish(db)
    assert snapshot_keys(db) == list(range(1, 41))
    assert_consumer_has_the_table(db, stream)


def test_a_writer_waits_for_the_chunk_that_has_its_row(db, folder):
    create_items(db, 10)
    stream = FileStream(db, folder).start()
    gate = Gate(db)
    db.execute("""
        CREATE FUNCTION halt() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM public.gate() WHERE NEW.op = 'snapshot'; RETURN NEW; END $$;
        CREATE TRIGGER halt BEFORE INSERT ON items_item_outbox FOR EACH ROW EXECUTE FUNCTION halt()""")
    call(db, "backfill", "items", "item")
    worker = gate.wait_for_arrival()
    with ThreadPoolExecutor() as pool:
        update = pool.submit(db.connect().execute, "UPDATE items SET n = 1 WHERE id = 1")
        try:
            wait_for_row(
                db, "backfills", f"EXISTS (SELECT FROM pg_locks WHERE pg_blocking_pids(pid) = '{{{worker}}}')"
            )
        finally:
            gate.open()
        update.result()
    assert [event["op"] for event in stream.events() if event["partitionkey"] == "1"] == [
        "snapshot",
        "update",
    ]


def test_a_consumer_ends_with_the_table_under_random_writes(db, folder):
    create_items(db, 1500, partitioned=True)
    stream = FileStream(db, folder).start()
    call(db, "backfill", "items", "item", chunk_size=50)
    changes = [
        "INSERT INTO items VALUES ({a}, 0) ON CONFLICT (id) DO UPDATE SET n = items.n + 1",
        "DELETE FROM items WHERE id = {a}",
        "UPDATE items SET id = {b} WHERE id = {a} AND NOT EXISTS (SELECT FROM items WHERE id = {b})",
    ]
    chance = random.Random(1)
    while state := db.dicts("SELECT rows_done FROM outbox.backfills WHERE state = 'running'"):
        with db.connection.transaction():
            for _ in range(3):
                a, b = (state[0]["rows_done"] + chance.randint(-60, 120) for _ in range(2))
                db.execute(chance.choice(changes).format(a=a, b=b))
    finish(db)
    assert_consumer_has_the_table(db, stream)


def test_an_aggregate_whose_children_change_under_a_chunk_ends_as_committed(db):
    db.execute("""
        CREATE TABLE items (id int PRIMARY KEY);
        CREATE TABLE parts (id int PRIMARY KEY, item_id int REFERENCES items);
        INSERT INTO items SELECT generate_series(1, 3); INSERT INTO parts VALUES (1, 1), (2, 2), (3, 3);
        SELECT outbox.capture_aggregate('items', 'item', '{parts}')""")
    gate = stop_at_row(db, 2)
    db.execute("UPDATE parts SET item_id = 2 WHERE id IN (1, 3); DELETE FROM items WHERE id = 3")
    gate.open()
    finish(db)
    last = "SELECT DISTINCT ON (key) op, payload -> 'parts' FROM items_item_outbox ORDER BY key, seq DESC"
    first, second, third = db.rows(last)
    assert (first, third[0]) == (("snapshot", []), "delete")
    assert second == ("snapshot", [{"id": part, "item_id": 2} for part in [1, 2, 3]])


def test_a_crash_leaves_no_gap_and_no_repeat(make_cluster):
    cluster = make_cluster()
    db = cluster.create_database()
    create_items(db, 40)
    db.execute("ANALYZE items")
    stop_at_row(db, 25)
    assert db.rows("SELECT rows_done, events FROM outbox.backfills") == [(20, 20)]
    cluster.crash()
    finish(db)
    assert snapshot_keys(db) == list(range(1, 41))


def test_pause_rename_restore_and_cancel(db, cluster, folder):
    create_items(db, 40)
    gate = stop_at_row(db, 25)
    machine.run(machine.program("pg_dump"), "-d", db.dsn, "-f", folder / "dump")
    call(db, "pause_backfill", "items", "item")
    db.execute("ALTER TABLE items RENAME id TO number")
    gate.open()
    db.execute("VACUUM ANALYZE items")
    state = wait_for_row(db, "backfills", "state = 'paused' AND rows_total = 40")
    assert (state["percent"], snapshot_keys(db)) == (50, list(range(1, 21)))
    call(db, "resume_backfill", "items", "item")
    finish(db)
    assert snapshot_keys(db) == list(range(1, 41))

    db.execute("CREATE DATABASE restored_backfill")
    restored = cluster.database("restored_backfill")
    machine.run(
        machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", restored.dsn, "-f", folder / "dump"
    )
    assert "resume_backfill" in wait_for_row(restored, "backfills", "state = 'stopped'")["last_error"]
    call(restored, "resume_backfill", "items", "item")
    finish(restored)
    assert snapshot_keys(restored) == list(range(1, 41))
    restored.drop()

    db.execute("DROP FUNCTION gate; TRUNCATE items_item_outbox; ALTER TABLE items RENAME number TO id")
    gate = stop_at_row(db, 15, restart=True)
    call(db, "cancel_backfill", "items", "item")
    gate.open()
    wait_until(lambda: not db.value("SELECT true FROM pg_stat_activity WHERE backend_type = 'pg_outbox job'"))
    assert snapshot_keys(db) == list(range(1, 11))


def test_a_new_primary_key_stops_it(db):
    create_items(db, 10)
    db.execute("""
        SELECT outbox.backfill('items', 'item');
        ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (n, id)""")
    assert "restart => true" in wait_for_row(db, "backfills", "state = 'retrying'")["last_error"]
    call(db, "backfill", "items", "item", restart=True)
    assert finish(db)["events"] == 10


def test_it_runs_as_the_owner_and_sees_all_rows(db):
    db.execute("""
        CREATE ROLE shop LOGIN; GRANT CREATE ON SCHEMA public TO shop; SELECT outbox.grant_admin('shop')""")
    db.connect("shop").execute("""
        CREATE TABLE seen (role name);
        CREATE FUNCTION note() RETURNS boolean LANGUAGE sql
            AS 'INSERT INTO public.seen SELECT current_user RETURNING true';
        CREATE DOMAIN noted int CHECK (note());
        CREATE TYPE pair AS (a noted);
        CREATE TABLE items (id pair PRIMARY KEY);
        INSERT INTO items VALUES ('(1)'), ('(2)'); TRUNCATE seen;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        SELECT outbox.capture('items', 'item')""")
    call(db, "backfill", "items", "item", "note()", chunk_size=1)
    assert finish(db)["events"] == 2
    assert db.column("SELECT DISTINCT role FROM seen") == ["shop"]
