"""Dumps, dropping and renaming, shutdown, and what a stream costs the rest of the cluster."""

import time

import psycopg
import pytest

from harness import machine
from harness.cluster import Cluster
from harness.stalling import BRISK, StalledStream, emit_bulk, slots, wait_for_scheduler_steps
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until
from harness.web import Receiver


@pytest.fixture(scope="module")
def cluster():
    """One of this module's own: its tests restart it, and measure what holds the whole cluster back."""
    with Cluster({**BRISK, "autovacuum": "off"}) as own:
        yield own


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e")
    return db


@pytest.fixture
def admin(cluster, db):
    """A session outside `db`. Databases that the test adds are dropped afterwards."""
    with cluster.database() as session:
        before = session.column("SELECT datname FROM pg_database")
        yield session
        for name in session.column("SELECT datname FROM pg_database WHERE datname <> ALL (%s)", [before]):
            cluster.database(name).drop()


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


def refusal(db, statement):
    with pytest.raises(psycopg.Error) as raised:
        db.execute(statement)
    assert raised.value.diag.message_hint, raised.value
    return f"{raised.value.diag.message_primary} {raised.value.diag.message_hint}"


def all_slots(db):
    return db.column("SELECT slot_name FROM pg_replication_slots")


def stall(db, receiver, phase):
    """Returns a stream that is stuck in `phase`, and the numbers of the events that it owes."""
    if phase == "catch-up":
        owed = emit_bulk(db, "e", 1)
        stream = StalledStream(db, receiver)
        assert stream.wait_for_request()["state"] == "catching_up"
        return stream, owed
    stream = StalledStream(db, receiver)
    db.wait_for_delivery("s")
    if phase == "large transaction":
        owed = emit_bulk(db, "e", 1)
    else:
        emit_numbers(db, "e", 1, 1)
        owed = [1]
    stream.wait_for_request()
    return stream, owed


# Dumps

CONFIGURATION = [
    "SELECT name, kind, options, granted_to::text FROM outbox.sinks",
    "SELECT to_jsonb(s) - 'outboxes' FROM outbox.streams s",
    "SELECT to_jsonb(t) FROM outbox.event_types t ORDER BY event_type",
    "SELECT to_jsonb(c) FROM outbox.captures c",
    "SELECT to_jsonb(d) FROM outbox.dead_letters d",
    "SELECT * FROM e_outbox ORDER BY seq",
    "SELECT count(*) FROM orders_order_changed_outbox",
]


def dump_and_restore(source, target, folder, method):
    dump = folder / "dump"
    if method == "plain":
        machine.run(machine.program("pg_dump"), "-d", source.dsn, "-f", dump)
        machine.run(machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", target.dsn, "-f", dump)
    else:
        machine.run(machine.program("pg_dump"), "-d", source.dsn, "-Fd", "-j4", "--no-sync", "-f", dump)
        machine.run(machine.program("pg_restore"), "--exit-on-error", "-j4", "-d", target.dsn, dump)


@pytest.mark.parametrize("method", ["plain", pytest.param("parallel", marks=pytest.mark.smoke)])
def test_restored_dump_is_complete_and_inert(db, admin, folder, method):
    db.execute("CREATE ROLE shop LOGIN; CREATE TABLE orders (id int PRIMARY KEY, n int)")
    call(db, "capture", "orders", "order.changed")
    call(db, "grant_admin", "shop")
    overrides = {"tables": {"e_outbox": {"filter": "strict $.payload.n > 0", "on_error": "dead_letter"}}}
    stream = FileStream(db, folder, options=overrides).start()
    call(db, "grant_sink", "s", "shop")
    emit_numbers(db, "e", 0, 1)
    call(db, "emit", "e", {"n": "no number"})
    db.execute("INSERT INTO orders VALUES (1, 2)")
    assert stream.numbers() == [1, 2]
    assert db.value("SELECT count(*) FROM outbox.dead_letters") == 1

    admin.execute("CREATE DATABASE restored")
    with db.cluster.database("restored") as restored:
        dump_and_restore(db, restored, folder, method)
        for query in CONFIGURATION:
            assert restored.rows(query) == db.rows(query), query
        status = restored.status("s")
        assert (status["state"], status["slot_name"]) == ("stopped", None)
        assert "outbox.resume_stream('s')" in status["last_error"]

        # Retention leaves what the stopped stream is to send.
        restored.execute("INSERT INTO orders VALUES (2, 3)")
        call(restored, "alter_event_type", "e", retention="1 ms", purge_uncovered=True)
        wait_for_scheduler_steps(restored, 0.3)
        assert restored.value("SELECT count(*) FROM e_outbox") == 3
        assert (stream.numbers(), slots(restored)) == ([1, 2], [])

        stream.db = restored
        stream.resume()
        assert stream.numbers() == [1, 2, 1, 2, 3]
        wait_until(lambda: restored.value("SELECT count(*) FROM e_outbox") == 0)
        call(restored.connect("shop"), "create_stream", "of_shop", "s", "{nothing}")


# Whole databases


@pytest.mark.smoke
@pytest.mark.parametrize("options", ["", "WITH (FORCE)"])
def test_owner_drops_a_database_whose_sink_hangs(db, admin, receiver, options):
    admin.execute(f"CREATE ROLE keeper LOGIN; ALTER DATABASE {db.name} OWNER TO keeper")
    stall(db, receiver, "streaming")
    db.close()
    admin.connect("keeper").execute(f"DROP DATABASE {db.name} {options}")
    assert all_slots(admin) == []
    assert admin.value("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_outbox relay'") == 0


def test_refused_drop_database_leaves_streams_running(db, admin, folder):
    stream = FileStream(db, folder).start()
    relay = stream.status()["relay_pid"]
    admin.execute("CREATE ROLE stranger LOGIN")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        admin.connect("stranger").execute(f"DROP DATABASE {db.name}")
    with pytest.raises(psycopg.errors.ActiveSqlTransaction), admin.connection.transaction():
        admin.execute(f"DROP DATABASE {db.name}")
    assert stream.status()["relay_pid"] == relay

    # This one gets as far as waiting for our own session to leave.
    admin.execute("SET statement_timeout = '300ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        admin.execute(f"DROP DATABASE {db.name}")
    admin.execute("RESET statement_timeout")
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]


def test_databases_are_dropped_at_every_stage_of_their_workers_start(cluster, admin, folder):
    stages = [
        "SELECT true",
        "SELECT true FROM pg_stat_activity WHERE backend_type = 'pg_outbox scheduler' AND datname = 'brief'",
        "SELECT relay_pid IS NOT NULL FROM outbox.status",
        "SELECT true FROM pg_replication_slots",
        "SELECT delivered > 0 FROM outbox.status",
    ]
    start = len(cluster.log())
    for stage in stages:
        for options in ("", "WITH (FORCE)"):
            with cluster.create_database("brief") as brief:
                call(brief, "create_event_type", "e")
                emit_numbers(brief, "e", 1, 1)
                FileStream(brief, folder)
                wait_until(lambda: brief.value(stage))  # noqa: B023
            admin.execute(f"DROP DATABASE brief {options}")
            assert all_slots(admin) == []
    assert "WARNING" not in cluster.log(start)
    wait_until(
        lambda: admin.value("SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'outbox'") == 1
    )


def test_copy_of_a_database_is_inert_and_the_original_carries_on(db, admin, folder):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]
    db.close()
    admin.execute(f"CREATE DATABASE copy TEMPLATE {db.name}")

    with db.cluster.database("copy") as copy:
        emit_numbers(copy, "e", 100, 100)
        emit_numbers(db, "e", 2, 2)
        assert stream.numbers() == [1, 2]
        assert "restored or copied" in copy.wait_for_state("s", "stopped")["last_error"]
        assert slots(copy) == []

        call(copy, "alter_sink", "s", {"path": str(folder / "copy.jsonl")})
        call(copy, "resume_stream", "s")
        copy.wait_for_delivery("s")
        assert [event["data"]["n"] for event in machine.json_lines(folder / "copy.jsonl")] == [1, 100]
        assert len(all_slots(db)) == 2
    assert stream.numbers() == [1, 2]


def test_renamed_database_keeps_its_slot(db, admin, folder):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    before = slots(db)
    db.close()
    start = len(db.cluster.log())
    admin.execute(f"ALTER DATABASE {db.name} RENAME TO renamed")
    with db.cluster.database("renamed") as stream.db:
        emit_numbers(stream.db, "e", 2, 2)
        assert (stream.numbers(), slots(stream.db)) == ([1, 2], before)
    assert "recovering" not in db.cluster.log(start)


@pytest.mark.parametrize("state", ["running", "paused", "stalled"])
def test_drop_extension_leaves_no_slot_or_worker(db, folder, receiver, state):
    if state == "stalled":
        stall(db, receiver, "catch-up")
    elif (stream := FileStream(db, folder).start()) and state == "paused":
        stream.pause()
    start = len(db.cluster.log())
    assert "CASCADE" in refusal(db, "DROP EXTENSION pg_outbox")
    db.execute("SET lock_timeout = '10s'; DROP EXTENSION pg_outbox CASCADE")
    wait_until(lambda: not slots(db))
    workers = "SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'outbox' AND datname = %s"
    wait_until(lambda: db.value(workers, [db.name]) == 0)
    assert "WARNING" not in db.cluster.log(start)

    db.execute("CREATE EXTENSION pg_outbox")
    call(db, "create_event_type", "again")
    stream = FileStream(db, folder, name="again")
    emit_numbers(db, "again", 1, 1)
    assert stream.numbers() == [1]


# Tables, schemas and roles


@pytest.mark.parametrize("state", ["running", "paused"])
def test_renames_lose_nothing(db, folder, state):
    db.execute("""
        CREATE ROLE shop LOGIN; SELECT outbox.grant_admin('shop');
        CREATE SCHEMA sales AUTHORIZATION shop; CREATE SCHEMA archive AUTHORIZATION shop""")
    shop = db.connect("shop")
    shop.execute("""
        CREATE TABLE sales.orders (n int PRIMARY KEY, note text);
        CREATE TABLE sales.mail (id int, payload jsonb, spare int);
        SELECT outbox.capture('sales.orders', 'order.changed');
        SELECT outbox.register_table('sales.mail', 'mail')""")
    stream = FileStream(db, folder, "{order.*,mail}")
    call(db, "grant_sink", "s", "shop")
    call(db, "alter_stream", "s", owner="shop")
    stream.start()
    if state == "paused":
        stream.pause()

    orders, mail = db.rows("SELECT 'sales.orders'::regclass::oid, 'sales.mail'::regclass::oid")[0]
    changes = [
        "ALTER TABLE sales.orders RENAME TO purchases",
        "ALTER TABLE sales.orders_order_changed_outbox RENAME TO purchases_outbox",
        "ALTER TABLE sales.purchases RENAME note TO remark",
        "ALTER TABLE sales.purchases DROP remark",
        "ALTER TABLE sales.mail RENAME payload TO body",
        "ALTER TABLE sales.mail DROP spare",
        "ALTER TABLE sales.mail SET SCHEMA archive",
        "ALTER SCHEMA sales RENAME TO trade",
        "ALTER ROLE shop RENAME TO store",
    ]
    for n, change in enumerate([*changes, "SELECT"]):
        names = db.rows("SELECT %s::oid::regclass::text, %s::oid::regclass::text", [orders, mail])[0]
        db.execute(f"INSERT INTO {names[0]} VALUES ({2 * n})")
        db.execute(f"INSERT INTO {names[1]} VALUES ({n}, jsonb_build_object('n', {2 * n + 1}))")
        db.execute(change)
    assert "unregister" in refusal(db, "ALTER TABLE archive.mail DROP body")
    stream.resume()
    assert stream.numbers() == list(range(2 * len(changes) + 2))


def test_outbox_with_undelivered_events_is_dropped_only_once_they_are_sent(db, folder):
    db.execute(
        "CREATE ROLE shop LOGIN; CREATE SCHEMA sales AUTHORIZATION shop; SELECT outbox.grant_admin('shop')"
    )
    with db.connect("shop") as shop:
        shop.execute("CREATE TABLE sales.orders (n int PRIMARY KEY)")
        outbox = call(shop, "capture", "sales.orders", "order.changed")
    stream = FileStream(db, folder).start()
    stream.pause()
    db.execute("INSERT INTO sales.orders VALUES (1); DROP TABLE sales.orders")
    for statement in (f"DROP TABLE {outbox}", "DROP SCHEMA sales CASCADE", "DROP OWNED BY shop"):
        assert "wait_for_delivery" in refusal(db, statement)

    stream.resume()
    assert stream.numbers() == [1]
    db.execute(f"""INSERT INTO {outbox} (payload) VALUES ('{{"n": 2}}')""")
    db.execute("DROP SCHEMA sales CASCADE")
    db.execute("DROP OWNED BY shop; DROP ROLE shop")
    emit_numbers(db, "e", 3, 3)
    assert stream.numbers() == [1, 2, 3]


@pytest.mark.parametrize("kind", ["capture", "register_cdc"])
def test_a_clean_restore_replaces_the_tables_of_a_paused_stream(db, folder, kind):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    call(db, kind, "t", "t")
    stream = FileStream(db, folder).start()
    machine.run(machine.program("pg_dump"), "-Fc", "-d", db.dsn, "-f", folder / "dump")
    stream.pause()
    db.execute("INSERT INTO t VALUES (2)")
    machine.run(machine.program("pg_restore"), "--clean", "--if-exists", "-d", db.dsn, folder / "dump")
    assert db.column("TABLE t") == [1]
    assert stream.status()["state"] == "stopped"


def test_a_restored_stream_keeps_its_outboxes_before_it_is_resumed(cluster, admin, db, folder):
    call(db, "alter_event_type", "e", retention="0", purge_uncovered=True)
    db.execute("CREATE ROLE granted_last; GRANT SELECT ON e_outbox TO granted_last")
    stream = FileStream(db, folder, "{e}")
    call(db, "grant_sink", "s", "granted_last")
    call(db, "alter_stream", "s", owner="granted_last")
    stream.start().pause()
    emit_numbers(db, "e", 1, 5)
    dump = folder / "dump"
    machine.run(machine.program("pg_dump"), "--no-privileges", "-d", db.dsn, "-f", dump)
    admin.execute("CREATE DATABASE ungranted")
    with cluster.database("ungranted") as copy:
        machine.run(machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", copy.dsn, "-f", dump)
        copy.execute("SELECT outbox._review_coverage(); SELECT outbox._purge('e_outbox'::regclass, NULL)")
        assert copy.value("SELECT count(*) FROM e_outbox") == 5
        copy.execute("GRANT SELECT ON e_outbox TO granted_last; SET ROLE granted_last")
        assert copy.value("SELECT outboxes::text FROM outbox.streams") == "{e_outbox}"


@pytest.mark.parametrize(
    "loss", ["REASSIGN OWNED BY {} TO postgres", "DROP OWNED BY {}", "ALTER SCHEMA app OWNER TO postgres"]
)
def test_access_ends_with_its_commit_and_the_backlog_stays_guarded(db, folder, loss):
    role = f"reader_{db.name}"
    db.execute(f"CREATE ROLE {role}; CREATE SCHEMA app; CREATE TABLE app.t (id int, payload jsonb)")
    schema = "GRANT USAGE ON SCHEMA app TO" if loss.startswith("DROP") else "ALTER SCHEMA app OWNER TO"
    db.execute(f"{schema} {role}; GRANT SELECT ON app.t TO {role}")
    call(db, "register_table", "app.t", append_only=True)
    stream = FileStream(db, folder)
    call(db, "grant_sink", "s", role)
    call(db, "alter_stream", "s", owner=role)
    stream.start()
    db.execute(loss.format(role) + """; INSERT INTO app.t VALUES (1, '{"n": 1}')""")
    assert stream.events() == []
    for statement in ("DROP TABLE app.t", "SELECT outbox.drop_stream('s')"):
        assert "wait_for_delivery" in refusal(db, statement)


def test_stream_of_a_dropped_role_stops_until_it_has_another_owner(db, folder):
    db.execute("CREATE ROLE shop IN ROLE pg_read_all_data")
    stream = FileStream(db, folder)
    call(db, "grant_sink", "s", "shop")
    call(db, "alter_stream", "s", owner="shop")
    stream.start()
    db.execute("DROP ROLE shop")
    assert "outbox.alter_stream('s', owner" in db.wait_for_state("s", "stopped")["last_error"]
    wait_until(lambda: stream.status()["relay_pid"] is None)
    emit_numbers(db, "e", 1, 1)
    # Its number could be another role's where a dump is restored.
    wait_until(lambda: db.value("SELECT owner::text FROM outbox.streams") == "-")
    machine.run(machine.program("pg_dump"), "-d", db.dsn)

    call(db, "alter_stream", "s", owner="postgres")
    assert stream.numbers() == [1]


def test_stream_starts_only_when_its_transaction_commits(db, folder):
    emit_numbers(db, "e", 1, 1)
    db.execute("BEGIN")
    FileStream(db, folder, name="rolled_back")
    db.execute("ROLLBACK; BEGIN")
    FileStream(db, folder, name="abandoned")
    db.execute("PREPARE TRANSACTION 'abandoned'")
    db.execute("ROLLBACK PREPARED 'abandoned'")
    db.execute("BEGIN")
    stream = FileStream(db, folder)
    db.execute("PREPARE TRANSACTION 'stream'")
    db.cluster.restart()
    wait_for_scheduler_steps(db, 0)
    assert slots(db) == []

    db.execute("COMMIT PREPARED 'stream'")
    assert stream.numbers() == [1]
    assert slots(db) == [stream.status()["slot_name"]]


# Shutdown


def restart_promptly(cluster, while_down=lambda: None):
    start = time.monotonic()
    cluster.stop("fast")
    seconds = time.monotonic() - start
    while_down()
    cluster.start()
    assert seconds < 5


@pytest.mark.parametrize(
    "phase", [pytest.param("streaming", marks=pytest.mark.smoke), "large transaction", "catch-up"]
)
def test_fast_shutdown_does_not_wait_for_a_hung_sink(db, receiver, phase):
    stream, owed = stall(db, receiver, phase)
    restart_promptly(db.cluster, stream.answer)
    assert stream.numbers() == owed


def test_fast_shutdown_does_not_wait_for_slot_creation(db, folder):
    db.execute("BEGIN")
    emit_numbers(db, "e", 1, 1)
    db.execute("PREPARE TRANSACTION 'in the way'")
    stream = FileStream(db, folder)
    wait_until(lambda: db.value("SELECT true FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted"))
    assert "creating the replication slot" in stream.status()["last_error"]
    restart_promptly(db.cluster)
    db.execute("COMMIT PREPARED 'in the way'")
    assert stream.numbers() == [1]
    assert len(slots(db)) == 1


# The rest of the cluster


def make_noise(db):
    """Leaves the WAL in a new segment, and returns a position in the one before."""
    db.execute("CREATE TABLE noise AS SELECT generate_series(1, 20000); DROP TABLE noise")
    position = db.value("SELECT pg_current_wal_lsn()")
    for _ in range(2):
        db.execute("SELECT pg_current_xact_id()")
        db.execute("SELECT pg_switch_wal()")
    db.execute("SELECT pg_current_xact_id()")
    return position


def wait_until_vacuum_removes_new_garbage(db):
    db.execute("CREATE TABLE garbage AS SELECT 1")
    db.execute("DELETE FROM garbage")

    def is_removed():
        db.execute("VACUUM garbage")
        return db.value("SELECT pg_relation_size('garbage') = 0")

    wait_until(is_removed, 10, lambda: db.rows("SELECT backend_type, backend_xmin FROM pg_stat_activity"))
    db.execute("DROP TABLE garbage")


@pytest.mark.parametrize("where", ["here", "in another database"])
def test_quiet_outbox_holds_back_neither_wal_nor_vacuum(db, admin, folder, where):
    stream = FileStream(db, folder).start()
    wait_until_vacuum_removes_new_garbage(db)
    noisy = db if where == "here" else admin
    xid = noisy.value("SELECT pg_current_xact_id()::text::int")
    position = make_noise(noisy)
    has_passed = """
        SELECT confirmed_flush_lsn > %(lsn)s::pg_lsn AND restart_lsn > %(lsn)s::pg_lsn
               AND catalog_xmin::text::int > %(xid)s FROM pg_replication_slots"""
    wait_until(
        lambda: db.value(has_passed, {"lsn": position, "xid": xid}),
        10,
        lambda: (position, xid, db.dicts("TABLE pg_replication_slots")),
    )
    assert stream.written() == []


@pytest.mark.parametrize("phase", ["large transaction", "catch-up"])
def test_stalled_sink_holds_back_neither_vacuum_nor_schema_changes(db, receiver, phase):
    stream, owed = stall(db, receiver, phase)
    db.execute("SET lock_timeout = '5s'; ALTER TABLE e_outbox ADD note text")
    wait_until_vacuum_removes_new_garbage(db)
    db.execute("VACUUM FULL e_outbox")

    stream.answer()
    call(db, "alter_sink", "s", {"url": receiver.url + "/again"})
    assert stream.numbers() == owed


def test_idle_stream_consumes_no_transaction_ids(db, folder):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]
    wait_until(
        lambda: db.value("SELECT horizon > outbox._full_xid(e.xmin) FROM outbox._horizons, e_outbox e")
    )

    next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())"
    before = db.value(next_xid)
    wait_for_scheduler_steps(db)
    assert db.value(next_xid) == before
