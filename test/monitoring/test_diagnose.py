"""outbox.diagnose(): each problem is found, and pasting its fix into psql clears it."""

import re
import subprocess
from pathlib import Path

import psycopg
import pytest

from harness import machine
from harness.cluster import Cluster
from harness.races import frozen
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until
from harness.web import Receiver, Reply

ODD_TABLE = '"it\'s\n""odd"""'
FAILING_QUERY = "SELECT 'k' AS key, to_jsonb(word::int) AS payload FROM words WHERE $1 < $2"


@pytest.fixture(scope="module")
def cluster():
    """With nothing to report, and no other test's transactions."""
    settings = {"max_slot_wal_keep_size": "1GB", "outbox.publisher_interval": "50ms"}
    with Cluster(settings, plugins=["pg_outbox"]) as healthy:
        yield healthy


def problems(db, max_lag="1min"):
    return db.dicts("SELECT * FROM outbox.diagnose(%s)", [max_lag])


def find(db, problem, max_lag="1min"):
    return wait_until(
        lambda: next((row for row in problems(db, max_lag) if row["problem"] == problem), None),
        explain=lambda: problems(db, max_lag),
    )


def paste(db, row):
    machine.run(machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", db.dsn, input=row["fix"])
    if "restart the server" in row["fix"]:
        db.cluster.restart()


def assert_healthy(db):
    wait_until(lambda: not problems(db), explain=lambda: problems(db))


def cure(db, problem, max_lag="1min"):
    row = find(db, problem, max_lag)
    paste(db, row)
    assert_healthy(db)
    return row


@pytest.fixture
def stream(db, folder):
    call(db, "create_event_type", "a")
    return FileStream(db, folder).start()


@pytest.fixture
def receiver(db):
    with Receiver() as running:
        call(db, "create_event_type", "a")
        call(db, "create_sink", "hook", "http", {"url": running.url})
        call(db, "create_stream", "s", "hook", "{*}")
        db.wait_for_delivery("s")
        yield running


def test_fixes_lead_from_a_default_server_to_a_healthy_one(make_cluster, folder):
    defaults = {"shared_preload_libraries": '"pgoutput", plpgsql', "wal_level": "replica"}
    db = make_cluster(defaults | {"max_worker_processes": 2, "max_replication_slots": 0}).create_database()
    if plugins := db.value("SELECT current_setting('output_plugin_libraries', true)"):
        paste(db, find(db, "plugin_not_allowed"))
        wait_until(lambda: db.value("SHOW output_plugin_libraries") == plugins + ", pg_outbox")
    call(db, "create_event_type", "a")
    stream = FileStream(db, folder, options={"on_slot_loss": "stop"})
    emit_numbers(db, "a", 1, 1)
    names = ["not_preloaded", "too_few_slots", "wal_level", "unbounded_wal"]
    assert [row["problem"] for row in problems(db)] == names
    for name in [*names, "too_few_workers"]:
        paste(db, find(db, name))
    assert stream.numbers() == [1]
    assert db.value("SHOW shared_preload_libraries") == "pgoutput, plpgsql, pg_outbox"
    assert_healthy(db)

    db.cluster.reload({"outbox.enabled": "off"})
    cure(db, "disabled")
    with db.cluster.standby().database(db.name) as standby:
        assert problems(standby) == []


@pytest.mark.smoke
def test_an_outbox_without_a_stream(db, folder):
    db.execute(f"CREATE TABLE {ODD_TABLE} (id int PRIMARY KEY)")
    call(db, "capture", ODD_TABLE, "order.{op}")
    assert "create_sink" in find(db, "no_stream")["fix"]
    call(db, "create_event_type", "other")
    other = FileStream(db, folder, "{other}", name="order")
    cure(db, "no_stream")
    db.execute(f"INSERT INTO {ODD_TABLE} VALUES (1)")
    assert wait_until(other.written)[0]["type"] == "order.created"


def test_an_outbox_that_its_only_stream_drops(db, stream):
    call(db, "alter_stream", "s", options={"tables.a_outbox.filter": "false"})
    assert find(db, "no_stream")["object"] == "public.a_outbox"


def test_a_mistyped_pattern(db, stream):
    call(db, "create_event_type", "order.paid")
    call(db, "alter_stream", "s", event_types=["a", "odrer.*"])
    cure(db, "unmatched_pattern")
    emit_numbers(db, "order.paid", 1, 1)
    assert stream.numbers() == [1]


def test_a_client_that_has_lost_its_slot(make_cluster):
    db = make_cluster({"max_slot_wal_keep_size": 0}, plugins=["pg_outbox"]).create_database()
    db.execute("SELECT pg_create_logical_replication_slot('client', 'pg_outbox')")
    for statement in [
        "SELECT pg_logical_emit_message(true, '', '')",
        "SELECT pg_switch_wal()",
        "CHECKPOINT",
    ] * 2:
        db.execute(statement)
    assert cure(db, "client_slot_lost")["object"] == "client"


def test_retention_that_cannot_delete(make_cluster):
    db = make_cluster({"outbox.retention_interval": "20ms"}).create_database()
    db.execute("""
        CREATE TABLE keyless (id int, payload jsonb, at timestamptz DEFAULT now());
        INSERT INTO keyless VALUES (1, '{}');
        CREATE PUBLICATION everything FOR ALL TABLES""")
    call(db, "register_table", "keyless", "a", time_column="at", retention="0", purge_uncovered=True)
    assert find(db, "retention_failing")["object"] == "public.keyless"
    db.cluster.wait_for_log("retention of public.keyless failed: cannot delete")
    db.execute("ALTER TABLE keyless REPLICA IDENTITY FULL")
    wait_until(lambda: db.value("SELECT count(*) FROM keyless") == 0)
    assert "retention_failing" not in [row["problem"] for row in problems(db)]


def test_columns_that_are_not_published(db, stream):
    db.execute(f"CREATE TABLE {ODD_TABLE} (id int PRIMARY KEY)")
    call(db, "capture", ODD_TABLE, "b")
    db.execute(f"ALTER TABLE {ODD_TABLE} ADD colour text")
    assert cure(db, "unpublished_columns")["message"].endswith(": colour")
    db.execute(f"INSERT INTO {ODD_TABLE} VALUES (1, 'red'); ALTER TABLE {ODD_TABLE} ADD password text")
    assert stream.events()[0]["data"] == {"id": 1, "colour": "red"}
    find(db, "unpublished_columns")
    call(db, "alter_capture", ODD_TABLE, "b", columns=["id", "colour"])
    assert problems(db) == []


def test_aggregates(db, stream):
    db.execute("CREATE TABLE root (id int PRIMARY KEY)")
    db.execute("CREATE TABLE leaves (id int PRIMARY KEY, root int REFERENCES root)")
    call(db, "capture_aggregate", "root", "b", children=["leaves"])
    for table in ("root", "leaves"):
        db.execute(f"ALTER TABLE {table} ADD n int DEFAULT 7")
        assert cure(db, "unpublished_columns")["object"] == f"public.{table}"
    db.execute("ALTER TABLE leaves DISABLE TRIGGER USER")
    cure(db, "disabled_trigger")
    db.execute("INSERT INTO root VALUES (1); INSERT INTO leaves VALUES (2, 1)")
    assert stream.events()[0]["data"] == {"id": 1, "n": 7, "leaves": [{"id": 2, "root": 1, "n": 7}]}


def test_the_fix_for_one_child_publishes_nothing_of_another(db, stream):
    db.execute("CREATE TABLE root (id int PRIMARY KEY)")
    for table, parent in [("branch", "root"), ("leaf", "branch"), ("other", "root")]:
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY REFERENCES {parent})")
    call(db, "capture_aggregate", "root", "b", children=["branch", "leaf", "other"])
    db.execute("ALTER TABLE branch ADD n int; ALTER TABLE other ADD password text")
    paste(db, next(row for row in problems(db) if row["object"] == "public.branch"))
    db.execute("".join(f"INSERT INTO {table} VALUES (1);" for table in ("root", "branch", "leaf", "other")))
    assert stream.events()[0]["data"] == {
        "id": 1,
        "branch": [{"id": 1, "n": None, "leaf": [{"id": 1}]}],
        "other": [{"id": 1}],
    }


def test_disabled_triggers(db, stream):
    db.execute(f"CREATE TABLE {ODD_TABLE} (id int PRIMARY KEY) PARTITION BY HASH (id)")
    db.execute(f"CREATE TABLE part PARTITION OF {ODD_TABLE} FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
    call(db, "capture", ODD_TABLE, "b", condition="id > 0")
    for number, table in enumerate([ODD_TABLE, "part"], 1):
        db.execute(f"ALTER TABLE {table} DISABLE TRIGGER ALL")
        assert [row["object"] for row in problems(db)] == [f"public.{table}"]
        cure(db, "disabled_trigger")
        db.execute(f"INSERT INTO {ODD_TABLE} VALUES ({number})")
        assert len(stream.events()) == number
    db.execute("ALTER EVENT TRIGGER outbox_ddl_command_end DISABLE")
    cure(db, "disabled_trigger")


@pytest.mark.parametrize(("action", "severity"), [("ENABLE", "warning"), ("DISABLE", "error")])
def test_the_extensions_own_triggers_get_their_modes_back(db, action, severity):
    modes = "SELECT oid, tgenabled FROM pg_trigger ORDER BY oid"
    installed = db.rows(modes)
    for table in db.column("SELECT tablename FROM pg_tables WHERE schemaname = 'outbox'"):
        db.execute(f"ALTER TABLE outbox.{table} {action} TRIGGER ALL")
    assert cure(db, "disabled_trigger")["severity"] == severity
    assert db.rows(modes) == installed


def test_a_fix_holds_no_control_character_of_a_name(db, stream):
    table = '"a\x15\\b\r\n--\'""\x1b"'
    db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY)")
    call(db, "capture", table, "b")
    db.execute(f"ALTER TABLE {table} DISABLE TRIGGER ALL")
    as_name = cure(db, "disabled_trigger")["fix"]
    db.execute(f"ALTER TABLE {table} ADD n int")
    as_literal = cure(db, "unpublished_columns")["fix"]
    for fix in (as_name, as_literal):
        statement, comment = fix.split("\n")
        assert statement.isprintable() and comment.startswith("-- ")


def test_a_suggested_stream_says_when_it_takes_every_outbox(db):
    db.execute("CREATE TABLE t (id int, kind text, payload json)")
    call(db, "register_table", "t", type_column="kind")
    assert "every outbox" in find(db, "no_stream")["fix"]


def test_cdc_without_a_key(db, stream):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    call(db, "register_cdc", "t", "b")
    db.execute("ALTER TABLE t REPLICA IDENTITY NOTHING")
    cure(db, "no_key")
    db.execute("ALTER TABLE t DROP CONSTRAINT t_pkey")
    cure(db, "no_key")


def test_a_blocked_stream_and_its_dead_letter(db, receiver):
    receiver.rule = Reply(400, b"hush-hush")
    event = call(db, "emit", "a", '{"card": "hush-hush"}')
    blocked = find(db, "stream_blocked")
    assert str(event) in blocked["message"] and "hush" not in str(blocked)
    paste(db, blocked)
    assert find(db, "dead_letters")["message"] == 'stream "s" has 1 dead letter'
    receiver.rule = None
    cure(db, "dead_letters")
    assert len(receiver.accepted) == 1


def test_an_outage_a_pause_and_lag(db, receiver):
    receiver.rule = Reply(503)
    emit_numbers(db, "a", 1, 1)
    retrying = find(db, "stream_retrying")
    assert "HTTP 503" in retrying["message"]
    receiver.rule = None
    paste(db, retrying)
    assert_healthy(db)

    call(db, "pause_stream", "s")
    cure(db, "stream_paused")

    receiver.rule = lambda _: receiver.closing.wait(0.1) and None
    emit_numbers(db, "a", 2, 20)
    paste(db, find(db, "stream_lagging", "300ms"))
    assert sum(request.method == "POST" for request in receiver.accepted) == 20
    assert problems(db, "300ms") == []


def test_a_relay_that_cannot_start(db, stream):
    stream.pause()
    slot = stream.status()["slot_name"]
    reader = [machine.program("pg_recvlogical"), "-d", db.dsn, "-S", slot, "--start", "--no-loop", "-f", "-"]
    with subprocess.Popen(reader) as intruder:
        try:
            wait_until(
                lambda: db.value("SELECT active FROM pg_replication_slots WHERE slot_name = %s", [slot])
            )
            stream.resume()
            assert slot in find(db, "stream_failing")["message"]
        finally:
            intruder.kill()
    wait_until(lambda: all(row["problem"] != "stream_failing" for row in problems(db)))


def test_stopped_streams(db, folder):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, payload json); CREATE ROLE app LOGIN; GRANT SELECT ON t TO app"
    )
    call(db, "register_table", "t", "a")
    stream = FileStream(db, folder).start()
    stream.drop_slot()
    stream.resume()
    assert "slot" in cure(db, "stream_stopped")["message"]
    stream.start()

    call(db, "grant_sink", "s", "app")
    call(db, "alter_stream", "s", owner="app")
    call(db, "revoke_sink", "s", "app")
    cure(db, "stream_stopped")
    db.execute("REVOKE SELECT ON t FROM app")
    paste(db, find(db, "outbox_unreadable"))
    cure(db, "stream_stopped")
    db.execute("REVOKE SELECT ON t FROM app; DROP OWNED BY app; DROP ROLE app")
    # A closer match than the catalog's, which anyone who may create in the schema could leave there.
    db.execute("CREATE FUNCTION public.quote_ident(name) RETURNS text LANGUAGE sql RETURN 'not_ours'")
    paste(db, find(db, "stream_stopped"))
    assert "may no longer read" in cure(db, "stream_stopped")["message"]
    stream.start()


@pytest.mark.parametrize("prepared", [False, True])
def test_a_slot_that_waits_for_a_transaction(db, folder, prepared):
    writer = db.connect()
    pid = writer.value("SELECT pg_backend_pid()")
    writer.execute("BEGIN; SELECT pg_current_xact_id()" + "; PREPARE TRANSACTION 'it''s'" * prepared)
    stream = FileStream(db, folder)
    message = cure(db, "slot_waiting")["message"]
    assert ("prepared transaction 'it''s'" if prepared else f"process {pid} ") in message
    stream.start()


def test_a_transaction_that_holds_back_slots_and_a_publisher(db, stream):
    for problem in ("long_transaction", "publisher_waiting"):
        writer = db.connect()
        writer.execute("BEGIN; SELECT pg_current_xact_id()")
        query = "SELECT 'k' AS key, '1'::jsonb AS payload WHERE $1 > $2"
        call(db, "create_publisher", problem, "a", query, db.value("SELECT now()::text"), "1h")
        row = find(db, problem, "20ms")
        assert f"process {writer.value('SELECT pg_backend_pid()')} " in row["message"]
        paste(db, row)
        wait_until(lambda: not problems(db, "20ms"))


def test_a_failing_publisher_shows_its_error_only_to_its_owner(db, stream):
    db.execute("CREATE TABLE words AS SELECT 'hush' AS word; CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    call(db, "create_publisher", "p", "a", FAILING_QUERY, "2020-01-01", "1 day", end_at="2020-01-02")
    assert "hush" in find(db, "publisher_failing")["message"]
    message = find(db.connect("watcher"), "publisher_failing")["message"]
    assert "22P02" in message and "hush" not in message
    db.execute("UPDATE words SET word = '1'")
    cure(db, "publisher_failing")
    assert len(wait_until(stream.events)) == 1


def test_a_failing_backfill(db, stream):
    db.execute("CREATE TABLE t AS SELECT 1 AS id, 0 AS n; ALTER TABLE t ADD PRIMARY KEY (id)")
    call(db, "capture", "t", "b", operations=["insert"])
    call(db, "backfill", "t", "b", condition="1 / n = 1")
    assert "division by zero" in find(db, "backfill_failing")["message"]
    db.execute("UPDATE t SET n = 1")
    cure(db, "backfill_failing")
    assert len(wait_until(stream.events)) == 1


def test_a_copied_database(cluster, db, stream):
    db.execute(
        "CREATE TABLE t AS SELECT generate_series(1, 100000) AS id; ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    call(db, "capture", "t", "b")
    call(db, "backfill", "t", "b", rows_per_second=1, chunk_size=1)
    query = "SELECT 'k' AS key, '1'::jsonb AS payload WHERE $1 > $2"
    call(db, "create_publisher", "p", "a", query, "2999-01-01", "1h")
    db.close()
    with cluster.database() as admin:
        admin.execute(f"CREATE DATABASE copy TEMPLATE {db.name}")
    copy = cluster.database("copy")
    try:
        found = problems(copy)
        assert [row["problem"] for row in found] == [
            "backfill_stopped",
            "publisher_stopped",
            "stream_stopped",
        ]
        for row in found:
            paste(copy, row)
        assert_healthy(copy)
    finally:
        copy.drop()


def test_sql_that_is_older_than_the_library(db):
    version = db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_outbox'")
    shared = Path(db.value("SELECT setting FROM pg_config WHERE name = 'SHAREDIR'"))
    script = shared / "extension" / f"pg_outbox--0.0.0--{version}.sql"
    db.execute("UPDATE pg_extension SET extversion = '0.0.0' WHERE extname = 'pg_outbox'")
    script.touch()
    try:
        assert version in cure(db, "version_mismatch")["message"]
    finally:
        script.unlink()


def test_who_sees_what(db, stream):
    db.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CREATE ROLE app LOGIN")
    stream.pause()
    db.execute("ALTER EVENT TRIGGER outbox_ddl_command_end DISABLE")
    watcher, app = db.connect("watcher"), db.connect("app")
    watcher.execute("SET default_transaction_read_only = on")
    assert [row["fix"] for row in problems(watcher)] == [row["fix"] for row in problems(db)] != []
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="GRANT pg_monitor TO app"):
        problems(app)
    call(db, "grant_admin", "app")
    [row] = problems(app)
    assert row["problem"] == "disabled_trigger" and "Ask a superuser" in row["fix"]
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        problems(db, "-1s")


def test_it_waits_for_no_lock_on_a_table(db, stream):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    call(db, "capture", "t", "b", condition="id > 0")
    call(db, "register_cdc", "u", "c")
    db.connect().execute("BEGIN; LOCK t, u, t_b_outbox")
    db.execute("SET lock_timeout = '5s'")
    assert problems(db) == []


def test_workers_are_recognisable(db, stream):
    db.execute(
        "CREATE FUNCTION nap() RETURNS jsonb LANGUAGE sql RETURN (SELECT '1'::jsonb FROM pg_sleep(60))"
    )
    call(
        db,
        "create_publisher",
        "p",
        "a",
        "SELECT 'k' AS key, nap() AS payload WHERE $1 < $2",
        "2020-01-01",
        "1h",
    )
    query = """SELECT backend_type, application_name FROM pg_stat_activity
               WHERE backend_type LIKE 'pg_outbox %' AND coalesce(datname = current_database(), true)
                 AND application_name <> '' -- a worker is listed before it names itself"""
    workers = wait_until(lambda: found if len(found := dict(db.rows(query))) == 4 else None)
    assert workers["pg_outbox launcher"] == "pg_outbox launcher"
    assert workers["pg_outbox relay"] == "pg_outbox relay s"
    assert workers["pg_outbox scheduler"].startswith("pg_outbox scheduler")
    assert workers["pg_outbox job"].endswith("publisher p")


def test_every_public_function_and_view_has_a_comment(db):
    comments = dict(
        db.rows("""
            SELECT oid::regprocedure::text, obj_description(oid, 'pg_proc') FROM pg_proc
            WHERE pronamespace = 'outbox'::regnamespace AND proname !~ '^_'
            UNION ALL
            SELECT oid::regclass::text, obj_description(oid, 'pg_class') FROM pg_class
            WHERE relnamespace = 'outbox'::regnamespace AND relkind = 'v' AND relname !~ '^_'""")
    )
    assert {"outbox.status", "outbox.diagnose(interval)"} <= set(comments)
    assert [name for name, comment in comments.items() if not comment] == []


@pytest.mark.parametrize("holder", ["SELECT 1; PREPARE TRANSACTION 'held'", "SELECT 1"])
def test_a_publisher_behind_a_transaction_that_shows_no_start(db, stream, holder):
    writer = db.connect()
    writer.execute("SET track_activities = off")
    writer.execute(f"BEGIN; {holder}")
    query = "SELECT 'k' AS key, '1'::jsonb AS payload WHERE $1 > $2"
    call(db, "create_publisher", "p", "a", query, db.value("SELECT (now() - interval '1min')::text"), "1h")
    paste(db, find(db, "publisher_waiting", "0"))
    wait_until(lambda: db.rows("TABLE outbox.publisher_runs"))


def test_a_fix_says_when_it_renames_members(db, stream):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, old int)")
    call(db, "capture", "t", "b")
    db.execute("ALTER TABLE t RENAME old TO new; ALTER TABLE t ADD more int")
    assert "new names" in cure(db, "unpublished_columns")["fix"]


def test_the_manual_lists_every_problem():
    source = "".join(path.read_text() for path in machine.ROOT.glob("control/diagnose/*_problems.sql"))
    # A problem's name follows its severity, and may be chosen by a CASE.
    choices = re.findall(
        r"(?:'error'|'warning'|\.severity\)?)(?: END)?,\s+('\w+'|CASE .*? END),", source, re.DOTALL
    )
    found = {name for choice in choices for name in re.findall(r"(?:^|THEN |ELSE )'(\w+)'", choice)}
    manual = (machine.ROOT / "docs/monitoring.md").read_text().split("| `problem` |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)`", "".join(line.split("|")[1] for line in manual.splitlines()[2:]))
    assert found == set(listed)


def test_a_new_stream_under_a_frozen_scheduler(db, stream, folder):
    with frozen(db, "scheduler"):
        call(db, "create_sink", "other", "file", {"path": str(folder / "other")})
        call(db, "create_stream", "new", "other", "{*}")
        row = find(db, "stream_failing", "0")
        assert row["object"] == "new" and "no scheduler has answered" in row["message"]
    db.wait_for_delivery("new")
    assert_healthy(db)
