"""A sink's secrets show nowhere, and rotate without a restart."""

from pathlib import Path

import psycopg
import pytest

from harness.streams import call, emit_numbers
from harness.web import Receiver, Reply

SECRET = "s3cr3t-t0ken"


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


def test_mentioning_a_sink_hides_no_statement_of_an_ordinary_role(make_cluster):
    cluster = make_cluster({"log_statement": "all"})
    cluster.create_database("shop").execute("CREATE ROLE app LOGIN")
    cluster.database("shop", "app").execute("/* create_sink(x) */ SELECT 'audited'")
    assert "SELECT 'audited'" in cluster.log()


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
