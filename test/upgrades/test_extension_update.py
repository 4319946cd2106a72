"""Each release is built from its commit, run for real, updated in place, and restored from dumps."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness import machine
from harness.jobs import Gate, wait_for_row
from harness.releases import RELEASES, ReleasedCluster, catalog_differences
from harness.stalling import BRISK, slots, wait_for_error, wait_for_scheduler_steps
from harness.streams import FileStream, call, emit_numbers, numbers, refusal
from harness.waiting import wait_until
from harness.web import SILENCE

UPDATE = "ALTER EXTENSION pg_outbox UPDATE"

# The first test builds the release.
pytestmark = pytest.mark.timeout(900)

# Every way to make events. Each row has a number n.
SHOP = """
    CREATE TABLE captured (n int PRIMARY KEY, note text);
    CREATE FUNCTION as_message(change jsonb) RETURNS outbox.message
    RETURN ROW(NULL, NULL, change -> 'after', NULL)::outbox.message;
    SELECT outbox.capture('captured', 'shop.captured', condition => 'n > 0');
    SELECT outbox.capture('captured', 'shop.transformed', transform => 'as_message');
    CREATE TABLE roots (n int PRIMARY KEY);
    CREATE TABLE lines (n int REFERENCES roots, line int, PRIMARY KEY (n, line));
    SELECT outbox.capture_aggregate('roots', 'shop.aggregate', '{lines}');
    SELECT outbox.capture_aggregate('roots', 'shop.queried', '{lines}',
        query => $$ SELECT json_build_object('n', $1, 'id', outbox.uuid_v7()) $$);
    CREATE TABLE registered (id uuid DEFAULT outbox.uuid_v7(), payload jsonb) PARTITION BY HASH (id);
    CREATE TABLE registered_0 PARTITION OF registered FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE registered_1 PARTITION OF registered FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    SELECT outbox.register_table('registered', 'shop.registered');
    CREATE TABLE mirrored (n int PRIMARY KEY);
    SELECT outbox.register_cdc('mirrored', 'shop.mirrored');
    SELECT outbox.create_event_type('shop.emitted')"""
WRITES = [
    "INSERT INTO captured VALUES (%(n)s)",
    "WITH root AS (INSERT INTO roots VALUES (%(n)s)) INSERT INTO lines VALUES (%(n)s, 1)",
    "INSERT INTO registered (payload) VALUES (jsonb_build_object('n', %(n)s::int))",
    "INSERT INTO mirrored VALUES (%(n)s)",
    "SELECT outbox.emit('shop.emitted', jsonb_build_object('n', %(n)s::int))",
]
KINDS = ["captured", "transformed", "aggregate", "queried", "registered", "mirrored", "emitted"]

# What the extension has put on users' tables.
ATTACHMENTS = r"""
    SELECT regexp_replace(pg_get_triggerdef(t.oid), '~[0-9a-f]{8}', '', 'g') || tgenabled::text
    FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
    WHERE relnamespace = 'public'::regnamespace AND NOT tgisinternal
    UNION ALL
    SELECT conrelid::regclass || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'public'::regnamespace
    UNION ALL
    SELECT adrelid::regclass || pg_get_expr(adbin, adrelid) FROM pg_attrdef JOIN pg_class c ON c.oid = adrelid
    WHERE relnamespace = 'public'::regnamespace"""


@pytest.fixture(params=RELEASES)
def old(request):
    """A cluster that runs the release."""
    with ReleasedCluster(request.param, BRISK | {"outbox.publisher_interval": "100ms"}) as cluster:
        yield cluster
        print(cluster.log()[-20000:])
        assert not cluster.crashes()


def replace_library(cluster):
    cluster.install_new_files()
    cluster.restart()


def write(db, n, order=1):
    with db.connection.transaction():
        for statement in WRITES[::order]:
            db.execute(statement, {"n": n})


def assert_complete(db, events):
    written = set(db.column("TABLE mirrored"))
    for kind in KINDS:
        assert set(numbers([event for event in events if event["type"] == f"shop.{kind}"])) == written, kind


@contextmanager
def writers(db):
    """Two sessions that lock in opposite orders. Yields a function that waits until both have gone on."""
    counter = itertools.count(db.value("SELECT coalesce(max(n), 0) + 1 FROM mirrored"))
    commits = {1: 0, -1: 0}
    stop = threading.Event()

    def keep_writing(order):
        with db.connect() as session:
            while not stop.wait(0.005):
                write(session, next(counter), order)
                commits[order] += 1

    def go_on():
        before = dict(commits)
        wait_until(
            lambda: any(run.done() for run in runs) or all(commits[o] > before[o] + 3 for o in commits)
        )

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(keep_writing, order) for order in commits]
        try:
            go_on()
            yield go_on
            go_on()
        finally:
            stop.set()
        for run in runs:
            run.result()


def has_assertions(db):
    """Each step of a job of 0.1.0 fails one of the server's, so there the tests do without jobs."""
    return db.value("SHOW debug_assertions") == "on"


def start_jobs(db):
    """Returns with a backfill and a publisher half done. They go on after a restart."""
    if has_assertions(db):
        return
    gate = Gate(db)
    db.execute("""
        CREATE TABLE stock (n int PRIMARY KEY);
        INSERT INTO stock SELECT generate_series(1, 40);
        SELECT outbox.capture('stock', 'job.stock');
        SELECT outbox.backfill('stock', 'job.stock', 'CASE n WHEN 25 THEN gate() ELSE true END',
                               chunk_size => 10);
        SELECT outbox.create_publisher('hours', 'job.hours', $$
            SELECT 'k' AS key, json_build_object('n', extract(hour FROM $1)::int) AS payload
            WHERE CASE extract(hour FROM $1) WHEN 2 THEN public.gate() ELSE true END
            $$, '2020-01-01 00:00+00', '1 hour', end_at => '2020-01-01 04:00+00')""")
    wait_until(lambda: len(gate.waiting()) == 2)
    assert db.rows("SELECT rows_done FROM outbox.backfills") == [(20,)]


def assert_jobs_finish(db):
    if has_assertions(db):
        return
    wait_for_row(db, "backfills", "state = 'done'")
    wait_for_row(db, "publishers", "state = 'done'")
    query = "SELECT (payload ->> 'n')::int FROM {} ORDER BY seq"
    assert db.column(query.format("stock_job_stock_outbox")) == list(range(1, 41))
    assert db.column(query.format("job_hours_outbox")) == [0, 1, 2, 3]


def make_dead_letter(db, folder):
    call(db, "create_event_type", "picky")
    settings = {"filter": "strict $.payload.n > 0", "on_error": "dead_letter"}
    stream = FileStream(db, folder, "{picky}", "picky", **settings).start()
    call(db, "emit", "picky", {"n": "no number"})
    assert stream.events() == []
    return stream


def assert_dead_letter_is_sent_again(stream):
    letter = stream.db.value("SELECT id FROM outbox.dead_letters")
    call(stream.db, "redrive", "picky", letter, {"n": 7})
    wait_until(lambda: 7 in numbers(stream.written()))


def problems(db):
    return db.column("SELECT problem FROM outbox.diagnose() WHERE severity = 'error'")


@pytest.mark.smoke
def test_all_that_is_under_way_goes_on_after_the_update(old, folder, receiver):
    db = old.create_database()
    db.execute(SHOP)
    live = FileStream(db, folder, "{shop.*}", "live").start()
    paused = FileStream(db, folder, "{shop.*}", "paused").start()
    paused.pause()
    picky = make_dead_letter(db, folder)
    start_jobs(db)
    db.execute("SELECT pg_create_logical_replication_slot('client', 'pg_outbox')")

    call(db, "create_event_type", "history")
    emit_numbers(db, "history", 1, 600)
    receiver.rule = lambda _: SILENCE if len(receiver.accepted) >= 200 else None
    call(db, "create_sink", "hook", "http", {"url": receiver.url})
    call(db, "create_stream", "hook", "hook", "{history}")
    wait_until(lambda: len(receiver.requests) > 200)
    assert db.value("SELECT pending FROM outbox._horizons WHERE stream = 'hook'")

    with writers(db):
        old.install_new_files()
        assert "Restart the server" in refusal(db, UPDATE)
        # The old relay starts the new sender, whose frames it does not know.
        live.pause()
        live.resume()
        wait_for_error(db, "live", "does not match the loaded library")
    slots_before = sorted(slots(db))

    old.restart()
    receiver.rule = None
    with writers(db) as go_on:
        old.wait_for_log(f'does nothing in database "{db.name}"')
        wait_for_scheduler_steps(db, 0.5)
        assert sorted(slots(db)) == slots_before
        assert live.status()["state"] == "stopped"
        assert UPDATE in live.status()["last_error"]
        assert db.column("SELECT fix FROM outbox.diagnose() WHERE problem = 'version_mismatch'") == [
            f"{UPDATE};"
        ]
        go_on()
        db.execute(UPDATE)

    assert_complete(db, live.events())
    assert paused.status()["state"] == "paused"
    paused.resume()
    assert_complete(db, paused.events())
    # No stream has fallen back on its tables.
    assert sorted(slots(db)) == slots_before
    assert len(paused.written()) == len(KINDS) * db.value("SELECT count(*) FROM mirrored")
    changes = db.column("SELECT data FROM pg_logical_slot_get_changes('client', NULL, NULL)")
    assert_complete(db, [json.loads(change) for change in changes])

    db.wait_for_delivery("hook")
    caught_up = numbers([request.json() for request in receiver.accepted])
    assert sorted(set(caught_up)) == list(range(1, 601))
    assert_jobs_finish(db)
    assert_dead_letter_is_sent_again(picky)
    assert problems(db) == []


def test_an_updated_database_equals_a_fresh_one(old):
    db = old.create_database()
    db.execute(SHOP)
    # Old WAL names the registry's file.
    registry = db.rows("SELECT oid, relfilenode FROM pg_class WHERE oid = 'outbox._outboxes'::regclass")
    old.install_new_files()
    with old.database() as session:
        assert "Restart the server" in refusal(session, "CREATE EXTENSION pg_outbox")
    old.restart()
    db.execute("CREATE ROLE another SUPERUSER LOGIN")
    updater = db.connect("another")
    updater.execute(UPDATE)
    assert updater.notices == []
    assert updater.column("SELECT objid FROM pg_depend WHERE refobjid = pg_my_temp_schema()") == []

    with old.create_database() as fresh:
        fresh.execute(SHOP)
        assert catalog_differences(db, fresh) == set()
        assert set(db.column(ATTACHMENTS)) == set(fresh.column(ATTACHMENTS))
        operations = "SELECT operations FROM outbox.event_types WHERE cdc"
        assert db.column(operations) == fresh.column(operations)
    assert (
        db.rows("SELECT oid, relfilenode FROM pg_class WHERE oid = 'outbox._outboxes'::regclass") == registry
    )


def test_migrations_of_the_application_go_on_before_the_update(old, folder):
    db = old.create_database()
    db.execute(SHOP)
    db.execute("""
        CREATE TABLE daily (id int, payload jsonb) PARTITION BY LIST (id);
        SELECT outbox.register_table('daily', 'shop.daily')""")
    stream = FileStream(db, folder, "{shop.*}").start()
    replace_library(old)
    write(db, 1)
    db.execute("""
        CREATE TABLE unrelated (n int); TRUNCATE unrelated; DROP TABLE unrelated;
        ALTER TABLE captured RENAME note TO remark; ALTER TABLE mirrored ADD remark text;
        CREATE INDEX ON lines (line);
        CREATE ROLE reader; GRANT SELECT ON captured TO reader; REVOKE SELECT ON captured FROM reader;
        GRANT pg_monitor TO reader; REVOKE pg_monitor FROM reader; REASSIGN OWNED BY reader TO postgres;
        CREATE TABLE daily_1 PARTITION OF daily FOR VALUES IN (1); INSERT INTO daily VALUES (1, '{}');
        ALTER TABLE mirrored DROP remark""")
    db.execute("ALTER TABLE daily DETACH PARTITION daily_1")
    write(db, 2)
    assert "may not have delivered" in refusal(db, "DROP TABLE shop_emitted_outbox")
    # The validator fails for a function whose symbol the library lacks.
    db.execute("SELECT fmgr_c_validator(oid) FROM pg_proc WHERE probin = '$libdir/pg_outbox'")
    db.execute(UPDATE)
    assert_complete(db, stream.events())
    assert "shop.daily" in [event["type"] for event in stream.written()]


def test_slots_go_with_an_extension_that_is_dropped_instead_of_updated(old, folder):
    db = old.create_database()
    FileStream(db, folder).start()
    replace_library(old)
    old.wait_for_log("does nothing in database")
    db.execute("DROP EXTENSION pg_outbox CASCADE")
    wait_until(lambda: slots(db) == [])


def test_the_update_starts_the_work_of_a_database_without_slots(old):
    db = old.create_database()
    call(db, "create_event_type", "e", retention="0", purge_uncovered=True)
    replace_library(old)
    old.wait_for_log("does nothing in database")
    # It takes up no background worker meanwhile.
    wait_until(lambda: not db.rows("SELECT FROM pg_stat_activity WHERE backend_type = 'pg_outbox scheduler'"))
    emit_numbers(db, "e", 1, 1)
    db.execute(UPDATE)
    wait_until(lambda: db.value("SELECT count(*) FROM e_outbox") == 0)


def dump(db, path, method):
    program = machine.program("pg_dump")
    machine.run(
        program, "-d", db.dsn, "-f", path, "--no-sync", *(["-Fd", "-j2"] if method == "parallel" else [])
    )
    return path


def restore(cluster, path, name):
    with cluster.database() as admin:
        admin.execute(f"CREATE DATABASE {name}")
    db = cluster.database(name)
    if path.is_dir():
        machine.run(machine.program("pg_restore"), "--exit-on-error", "-j4", "-d", db.dsn, path)
    else:
        machine.run(machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", db.dsn, "-f", path)
    return db


def test_dumps_from_before_and_after_the_update_restore_and_work(old, folder):
    db = old.create_database()
    db.execute(SHOP)
    stream = FileStream(db, folder, "{shop.*}").start()
    picky = make_dead_letter(db, folder)
    start_jobs(db)
    FileStream(db, folder, "{job.*}", "jobs")
    write(db, 1)
    dumps = [dump(db, folder / method, method) for method in ("plain", "parallel")]
    replace_library(old)
    dumps.append(dump(db, folder / "waiting", "plain"))
    db.execute(UPDATE)
    assert_jobs_finish(db)
    dumps.append(dump(db, folder / "updated", "parallel"))
    attachments = set(db.column(ATTACHMENTS))
    db.drop()

    for path in dumps:
        stream.path.unlink(missing_ok=True)
        picky.path.unlink(missing_ok=True)
        stream.db = picky.db = copy = restore(old, path, path.name + "_copy")
        assert stream.status()["state"] == "stopped"
        write(copy, 2)
        copy.execute("""
            SELECT outbox.resume_stream(stream) FROM outbox.status;
            SELECT outbox.resume_publisher(name) FROM outbox.publishers WHERE state = 'stopped';
            SELECT outbox.resume_backfill(relation, event_type) FROM outbox.backfills
            WHERE state = 'stopped'""")
        stream.start()
        write(copy, 3)
        assert_complete(copy, stream.events())
        assert_jobs_finish(copy)
        assert_dead_letter_is_sent_again(picky)
        assert set(copy.column(ATTACHMENTS)) == attachments, path.name
        copy.drop()


EMIT_JSON = "outbox.emit(text, json, anycompatible, jsonb, uuid, regclass)"
EMIT_TEXT = "outbox.emit(text, text, anycompatible, jsonb, uuid, regclass)"
PRIVILEGES = f"""
    SELECT ARRAY[outbox._is_admin('manager'), NOT outbox._is_admin('app'),
                 has_function_privilege('app', '{EMIT_JSON}', 'EXECUTE'),
                 NOT has_function_privilege('app', '{EMIT_TEXT}', 'EXECUTE'),
                 NOT has_table_privilege('app', 'outbox.status', 'SELECT'),
                 has_column_privilege('app', 'outbox.status', 'state', 'SELECT'),
                 has_table_privilege('manager', 'outbox.status', 'SELECT WITH GRANT OPTION'),
                 has_table_privilege('watcher', 'outbox.status', 'SELECT'),
                 has_table_privilege('watcher', 'outbox._streams', 'SELECT'),
                 has_schema_privilege('manager', 'outbox', 'CREATE'),
                 NOT has_table_privilege('app', 'outbox._sinks', 'SELECT')]"""


def test_what_users_have_built_on_the_extension_stays(old, folder):
    db = old.create_database()
    db.execute(f"""
        CREATE ROLE manager; CREATE ROLE app; CREATE ROLE watcher;
        SELECT outbox.grant_admin('manager'), outbox.create_event_type('e');
        REVOKE EXECUTE ON FUNCTION {EMIT_TEXT} FROM PUBLIC;
        REVOKE SELECT ON outbox.status FROM PUBLIC;
        GRANT SELECT (state) ON outbox.status TO app;
        GRANT SELECT ON outbox.status TO manager WITH GRANT OPTION;
        SET ROLE manager; GRANT SELECT ON outbox.status TO watcher; RESET ROLE;
        GRANT SELECT ON outbox._streams TO watcher;
        GRANT CREATE ON SCHEMA outbox TO manager;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO app;

        CREATE VIEW watched AS SELECT * FROM outbox.status;
        CREATE VIEW troubles AS SELECT * FROM outbox.diagnose();
        CREATE FUNCTION stream_count() RETURNS bigint RETURN (SELECT count(name) FROM outbox.streams);
        CREATE TABLE outbox._notes (note text);
        CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM outbox.emit('e', jsonb_build_object('tag', tg_tag)); END $$;
        CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION audit()""")
    FileStream(db, folder).start()
    assert all(db.value(PRIVILEGES))
    replace_library(old)
    db.execute(UPDATE)

    assert db.column("SELECT payload FROM e_outbox") == [{"tag": "ALTER EXTENSION"}]
    db.execute("DROP EVENT TRIGGER audit")
    assert db.rows("SELECT stream, stream_count() FROM watched") == [("s", 1)]
    assert db.column("SELECT problem FROM troubles WHERE severity = 'error'") == []
    assert db.rows("SELECT FROM pg_trigger WHERE tgrelid = 'outbox._notes'::regclass") == []
    assert db.value(PRIVILEGES) == [True] * 11
    internal = """
        SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'outbox'::regnamespace
        AND relname ~ '^_' AND relname <> '_notes' AND relkind IN ('r', 'v')
        AND has_table_privilege('app', oid, 'SELECT')"""
    assert db.column(internal) == []

    # Granting within the script would make them the extension's own, and keep them out of dumps.
    with restore(old, dump(db, folder / "dump", "plain"), "copy") as copy:
        assert copy.value(PRIVILEGES) == [True] * 11


def test_a_backlog_whose_rows_were_deleted_before_the_update_keeps_its_slot(old, folder):
    db = old.create_database()
    call(db, "create_event_type", "e")
    stream = FileStream(db, folder).start()
    stream.pause()
    emit_numbers(db, "e", 1, 2)
    db.execute("DELETE FROM e_outbox")
    replace_library(old)
    db.execute(UPDATE)

    def exceed_limit():
        db.execute("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 3000000))")

    old.reload({"outbox.max_retained_wal": "2MB"})
    exceed_limit()
    assert "wal_over_limit" in db.column("SELECT problem FROM outbox.diagnose()")
    wait_for_scheduler_steps(db)
    stream.resume()
    assert stream.numbers() == [1, 2]

    stream.pause()
    exceed_limit()
    wait_until(lambda: not slots(db))


def test_a_restore_takes_its_turn_before_it_locks_a_table_for_row_security(db):
    db.execute("CREATE TABLE t (n int PRIMARY KEY)")
    as_a_dump = "SET check_function_bodies = off; SET client_min_messages = warning; SET row_security = off"
    waits = "SELECT pid FROM pg_locks WHERE NOT granted"
    with db.connect() as loader, db.connect() as other, ThreadPoolExecutor() as pool:
        loader.execute("BEGIN; SELECT outbox._lock_as_object('outbox._outboxes')")
        other.execute(as_a_dump)
        securing = pool.submit(other.execute, "ALTER TABLE t ENABLE ROW LEVEL SECURITY")
        try:
            wait_until(lambda: db.value(waits) or securing.done())
            assert not securing.done()
            loader.execute("LOCK t NOWAIT")
        finally:
            loader.execute("ROLLBACK")
        securing.result()


def test_unusual_outboxes_are_updated_and_outlast_two_restores(old, folder):
    db = old.create_database()
    db.execute("""
        CREATE ROLE shop; CREATE ROLE reader LOGIN; CREATE ROLE backup LOGIN IN ROLE pg_read_all_data;
        CREATE TABLE orders (n int PRIMARY KEY); ALTER TABLE orders OWNER TO shop;
        CREATE TABLE lines (n int PRIMARY KEY REFERENCES orders); ALTER TABLE lines OWNER TO shop;
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY; ALTER TABLE lines ENABLE ROW LEVEL SECURITY;
        GRANT CREATE ON SCHEMA public TO shop; REVOKE USAGE ON SCHEMA outbox FROM PUBLIC;
        SELECT outbox.capture_aggregate('orders', 'open', '{lines}'), outbox.capture('orders', 'shut');
        ALTER TABLE orders_shut_outbox ENABLE ROW LEVEL SECURITY;
        GRANT SELECT ON orders_open_outbox, orders_shut_outbox TO reader;
        CREATE SEQUENCE own; ALTER TABLE orders_open_outbox ALTER seq SET DEFAULT nextval('own');
        CREATE TABLE notes (n int); SELECT outbox.create_event_type('note', 'notes');
        CREATE TABLE old_notes () INHERITS (notes)""")
    dumps = [dump(db, folder / method, method) for method in ("plain", "parallel")]
    replace_library(old)
    db.execute(UPDATE)

    def check(copy):
        copy.execute("""
            TRUNCATE orders_open_outbox, orders_shut_outbox;
            ALTER TABLE orders_open_outbox SET (fillfactor = 90);
            INSERT INTO orders SELECT count(*) FROM orders; SELECT outbox.emit('note', '1')""")
        counts = "SELECT (SELECT count(*) FROM orders_open_outbox), (SELECT count(*) FROM orders_shut_outbox)"
        seen = [copy.connect(role).rows(counts)[0] for role in ("postgres", "reader", "backup")]
        assert seen == [(1, 1), (1, 0), (0, 0)], copy.name

    check(db)
    for path in dumps:
        copy = restore(old, path, path.name + "_copy")
        check(copy)
    check(restore(old, dump(copy, folder / "again", "plain"), "again"))


def test_scans_that_are_owed_survive_the_update(old, folder):
    db = old.create_database()
    db.execute("""
        CREATE TABLE mixed (id serial, kind text, payload jsonb);
        SELECT outbox.register_table('mixed', type_column => 'kind', order_column => 'id',
                                     append_only => true)""")

    def put(kind, *written):
        for n in written:
            db.execute("INSERT INTO mixed (kind, payload) VALUES (%s, %s)", [kind, json.dumps({"n": n})])

    # Number 0 blocks a scan halfway.
    def blocked(name, event_types):
        return FileStream(db, folder, event_types, name, filter="1 / $.payload.n > 0")

    put("a", 1)
    put("b", 11, 0, 12)
    streams = {name: FileStream(db, folder, "{a}", name).start() for name in ("added", "replayed", "revoked")}
    streams["adding"] = blocked("adding", "{a}").start()
    call(db, "alter_stream", "adding", event_types="{a,b}")
    streams["lost"] = blocked("lost", "{b}")
    for name in ("adding", "lost"):
        db.wait_for_state(name, "blocked")
        wait_until(lambda: 11 in numbers(streams[name].written()))  # noqa: B023
    streams["lost"].drop_slot()
    put("b", 13)
    streams["lost"].resume()
    wait_until(lambda: db.value("SELECT bool_or(must_repeat) FROM outbox._horizons"))
    role = streams["revoked"].hand_over("mixed")
    db.execute(f"REVOKE SELECT ON mixed FROM {role}")
    for stream in streams.values():
        stream.pause()
    call(db, "alter_stream", "added", event_types="{a,b}")
    call(db, "replay", "replayed", "-infinity")
    put("a", 2)

    replace_library(old)
    db.execute(UPDATE)
    db.execute(f"GRANT SELECT ON mixed TO {role}")
    for name, stream in streams.items():
        call(db, "alter_stream", name, on_error="skip")
        stream.resume()
    assert streams["added"].numbers() == [1, 11, 0, 12, 13, 2]
    assert streams["replayed"].numbers() == [1, 1, 2]
    assert list(dict.fromkeys(streams["revoked"].numbers())) == [1, 2]
    assert streams["adding"].numbers() == [1, 11, 12, 13, 2]
    assert streams["lost"].numbers() == [11, 12, 13]


def test_a_partition_that_came_before_a_first_snapshot_is_part_of_it(old, folder):
    db = old.create_database()
    db.execute("""
        CREATE TABLE parted (n int PRIMARY KEY) PARTITION BY LIST (n);
        CREATE TABLE first PARTITION OF parted FOR VALUES IN (1);
        SELECT outbox.register_cdc('parted', 'parted'), outbox.create_event_type('e');
        INSERT INTO parted VALUES (1)""")
    stream = FileStream(db, folder, "{e}").start()
    stream.pause()
    call(db, "alter_stream", "s", event_types="{e,parted}")
    db.execute("CREATE TABLE second PARTITION OF parted FOR VALUES IN (2)")
    db.execute("INSERT INTO parted VALUES (2)")

    replace_library(old)
    db.execute(UPDATE)
    stream.resume()
    assert sorted(stream.numbers()) == [1, 2]
