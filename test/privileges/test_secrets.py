"""A sink's secrets show nowhere, and rotate without a restart."""

from pathlib import Path

import psycopg
import pytest

from harness import machine
from harness.releases import ReleasedCluster
from harness.streams import call, emit_numbers, refusal
from harness.web import Receiver, Reply

SECRET = "s3cr3t-t0ken"
KEY = "5e" * 32


def everything_visible(db):
    views = db.column("SELECT viewname FROM pg_views WHERE schemaname = 'outbox' AND viewname !~ '^_'")
    seen = [str(db.rows(f"SELECT * FROM outbox.{view}")) for view in views]
    for pid in db.rows("SELECT relay_pid, sender_pid FROM outbox.status")[0]:
        seen.append(Path(f"/proc/{pid}/cmdline").read_text())
    seen.append(str(db.rows("TABLE pg_stat_activity")))
    return "\n".join(seen) + db.cluster.log()


def test_no_secret_in_views_logs_errors_or_ps(make_cluster):
    cluster = make_cluster({"log_statement": "all", "log_min_duration_statement": 0})
    db = cluster.create_database()
    call(db, "create_event_type", "e")
    with Receiver() as receiver:
        receiver.rule = lambda request: Reply(401, request.headers["Authorization"].encode())
        options = {"url": receiver.url, "token": SECRET}
        call(db.connect(), "create_sink", "hook", "http", options)
        call(db, "create_stream", "s", "hook", ["e"])
        emit_numbers(db, "e", 1, 1)
        db.wait_for_state("s", "retrying")
        assert receiver.requests[0].headers["Authorization"] == f"Bearer {SECRET}"

        kafka = {"bootstrap.servers": "127.0.0.1:1", "sasl.password": SECRET}
        failures = [
            lambda: call(db, "create_sink", "hook", "http", options | {"token": SECRET + "2"}),
            lambda: call(db, "create_sink", "other", "http", options | {"tokn": SECRET}),
            lambda: call(db, "create_sink", "other", "http", {"url": f"ftp://me:{SECRET}@127.0.0.1"}),
            lambda: call(db, "create_sink", "other", "kafka", kafka | {"acks": 0}),
            lambda: call(db, "create_sink", "bad name", "kafka", kafka),
            lambda: call(db, "alter_sink", "missing", options),
            lambda: db.execute("SELECT outbox.create_sink('x', 'kafak', %s)", [f'{{"token": "{SECRET}"}}']),
            lambda: db.execute(
                f"""DO $$ BEGIN PERFORM outbox.create_sink('x', 'y', '{{"t": "{SECRET}"}}'); END $$"""
            ),
        ]
        for fail in failures:
            with pytest.raises(psycopg.Error) as error:
                fail()
            assert SECRET not in f"{error.value.diag.message_primary} {error.value.diag.message_hint}"
        # The server's own parsers quote the input, but only to the client that sent it.
        for malformed in (f"""'{{"token": "{SECRET}" oops}}'""", f"""'{{"token": "{SECRET}"}}"""):
            with pytest.raises(psycopg.Error):
                db.execute(f"SELECT outbox.create_sink('x', 'http', {malformed})")

        visible = everything_visible(db)
        assert "create_sink" in visible
        assert SECRET not in visible


def test_mentioning_a_sink_hides_no_statement(db):
    db.execute("CREATE ROLE app LOGIN; ALTER ROLE app SET log_statement = 'all'")
    for role, statement in [
        ("app", "SELECT 1/0 /* create_sink(x) */"),
        ("app", "SELECT 2/0, 'create_sink(x)'"),
        ("postgres", "SELECT 3/0 /* create_sink(x) */"),
    ]:
        with pytest.raises(psycopg.errors.DivisionByZero):
            db.connect(role).execute(statement)
        assert f"STATEMENT:  {statement}" in db.cluster.log()
    db.connect("app").execute("SELECT 'create_sink(x)', 'audited'")
    assert "statement: SELECT 'create_sink(x)', 'audited'" in db.cluster.log()

    with pytest.raises(psycopg.errors.InvalidName):
        call(db, "create_sink", "bad name", "http", {"token": SECRET})
    assert 'may hold a secret: SELECT "outbox"."create_sink"(...' in db.cluster.log()


def test_a_logical_consumer_of_all_tables_sees_no_secret(db):
    db.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    db.execute("SELECT pg_create_logical_replication_slot('theirs', 'pgoutput', temporary => true)")
    options = {"url": f"http://127.0.0.1:1/?key={SECRET}", "headers": {"X-Key": SECRET}}
    call(db, "create_sink", "hook", "http", options)
    call(db, "alter_sink", "hook", {"token": SECRET, "encryption_keys": {"a": KEY}})
    call(db, "create_sink", "bus", "http", {"url": "http://127.0.0.1:1", "token": SECRET})
    call(db, "drop_sink", "hook")
    changes = b"".join(
        db.column("""SELECT data FROM pg_logical_slot_get_binary_changes(
                         'theirs', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything')""")
    ).decode("latin1")
    assert '"token": "********"' in changes
    assert SECRET not in changes
    assert KEY not in changes
    assert db.column("SELECT option_name FROM pg_user_mappings, pg_options_to_table(umoptions)") == ["bus"]
    db.execute("DROP EXTENSION pg_outbox")


def test_pg_read_all_data_cannot_read_a_secret(db, receiver):
    db.execute("CREATE ROLE analyst LOGIN IN ROLE pg_read_all_data")
    long_secret = "".join(f"{n}é" for n in range(500))
    options = {"url": receiver.url, "token": SECRET}
    call(db, "create_sink", "hook", "http", options)
    call(db, "create_sink", "twin", "http", options)
    call(db, "create_sink", "long", "http", {"url": receiver.url, "token": long_secret})
    analyst = db.connect("analyst")
    stored = dict(analyst.rows("SELECT o.* FROM pg_user_mapping, pg_options_to_table(umoptions) o"))
    assert SECRET not in str(stored)
    assert SECRET.encode().hex() not in str(stored)
    assert stored["hook"] != stored["twin"]

    db.execute("ANALYZE outbox._secrets_key")
    assert analyst.rows("TABLE outbox._secrets_key") == []
    analyzed = """
        SELECT attname FROM pg_statistic JOIN pg_attribute ON (attrelid, attnum) = (starelid, staattnum)
        WHERE starelid = 'outbox._secrets_key'::regclass"""
    assert analyst.column(analyzed) == ["is_only_row"]
    assert db.value("SELECT outbox._sink_options('long') ->> 'token'") == long_secret
    call(db, "create_event_type", "e")
    call(db, "create_stream", "s", "hook", ["e"])
    assert_sends_the_secret(db, receiver)


def restore(source, admin):
    """Returns the dump, and a database that has it."""
    dump = machine.run(machine.program("pg_dump"), "-d", source.dsn)
    admin.execute("CREATE DATABASE restored")
    restored = admin.cluster.database("restored")
    machine.run(machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", restored.dsn, input=dump)
    return dump, restored


def assert_sends_the_secret(db, receiver):
    emit_numbers(db, "e", 1, 1)
    db.wait_for_delivery("s")
    assert receiver.requests[-1].headers["Authorization"] == f"Bearer {SECRET}"


def test_a_restored_sink_says_which_secrets_it_lacks(db, admin, receiver):
    options = {"url": receiver.url, "token": SECRET, "headers": {"X-Key": SECRET}}
    call(db, "create_event_type", "e")
    call(db, "create_sink", "hook", "http", options)
    call(db, "create_sink", "other", "http", options)
    call(db, "create_stream", "s", "hook", ["e"])
    dump, restored = restore(db, admin)
    assert SECRET not in dump
    with restored:
        call(restored, "resume_stream", "s")
        lack = "restored without the secret of headers, token"
        assert restored.status("s")["state"] == "stopped"
        assert lack in restored.status("s")["last_error"]
        assert lack in call(restored, "test_sink", "hook")[1]
        fixes = restored.column("SELECT fix FROM outbox.diagnose() WHERE problem = 'missing_secret'")
        assert "lacks the secret" in refusal(restored, fixes[0])
        assert "of headers" in refusal(restored, """SELECT outbox.alter_sink('other', '{"token": "t"}')""")

        call(restored, "alter_sink", "other", {"token": "t"}, reset=["headers"])
        call(restored, "create_sink", "hook", "http", options)
        assert_sends_the_secret(restored, receiver)
        assert restored.rows("SELECT * FROM outbox.diagnose() WHERE problem = 'missing_secret'") == []

        # A subscriber gets a change as a masked row, which must not leave a former secret in force.
        changed = """jsonb_set(options, '{headers,X-New}', '"********"')"""
        restored.execute(f"UPDATE outbox._sinks SET options = {changed}, public_options = {changed}")
        assert "without the secret of headers." in restored.status("s")["last_error"]


@pytest.mark.timeout(900)  # it may have to build the release
def test_the_update_moves_secrets_and_names_open_outboxes(receiver):
    with ReleasedCluster("0.1.0") as cluster, cluster.create_database() as db, cluster.database() as admin:
        call(db, "create_event_type", "e")
        call(db, "create_sink", "hook", "http", {"url": receiver.url, "token": SECRET})
        call(db, "create_stream", "s", "hook", ["e"])
        db.execute("""
            ANALYZE outbox._sinks; CREATE ROLE reader; CREATE ROLE backup LOGIN IN ROLE pg_read_all_data;
            ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader;
            CREATE TABLE orders (n int PRIMARY KEY); ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
            SELECT outbox.capture('orders', 'order'); INSERT INTO orders VALUES (1)""")
        cluster.install_new_files()
        cluster.restart()
        dump, restored = restore(db, admin)
        assert SECRET in dump

        db.execute("ALTER EXTENSION pg_outbox UPDATE")
        assert any("rotate the secrets of these sinks: hook" in notice for notice in db.notices)
        assert db.connect("backup").rows("TABLE orders_order_outbox") == []
        assert db.connect("backup").rows("TABLE outbox._secrets_key") == []
        with restored:
            call(restored, "resume_stream", "s")
            for each in (db, restored):
                assert SECRET not in str(each.rows("TABLE outbox._sinks"))
                assert_sends_the_secret(each, receiver)
                exposed = each.column("SELECT fix FROM outbox.diagnose() WHERE problem = 'outbox_exposed'")
                assert any("FROM reader" in fix for fix in exposed)
                each.execute("\n".join(exposed))
                assert not each.value("SELECT has_table_privilege('reader', 'orders_order_outbox', 'SELECT')")
                assert each.connect("backup").rows("TABLE orders_order_outbox") == []


def test_a_rotated_secret_file_needs_no_restart(db, folder):
    token = folder / "token"
    token.write_text("old\n")
    call(db, "create_event_type", "e")
    with Receiver() as receiver:
        receiver.rule = lambda request: (
            Reply(401) if request.headers["Authorization"] != "Bearer new" else None
        )
        call(db, "create_sink", "hook", "http", {"url": receiver.url, "token": {"file": str(token)}})
        call(db, "create_stream", "s", "hook", ["e"])
        emit_numbers(db, "e", 1, 1)
        before = db.wait_for_state("s", "retrying")
        token.write_text("new\n")
        db.wait_for_delivery("s")
        assert db.status("s")["sender_pid"] == before["sender_pid"]
