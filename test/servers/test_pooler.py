"""The program pg_outbox leaves nothing in a session that a pooler hands to the next client."""

import json

import psycopg
import pytest

from conftest import require
from harness.manifests import EXAMPLES, example, run_client
from harness.monitor import Monitor
from harness.streams import call
from harness.tools import pgbouncer
from harness.waiting import wait_until

SESSION = """
    SELECT pg_backend_pid(), current_user, pg_my_temp_schema(),
           (SELECT json_object_agg(name, setting) FROM pg_settings
            WHERE name !~ '\\.' OR source = 'session'), -- a library adds its settings when it is loaded
           ARRAY(SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
           ARRAY(SELECT name FROM pg_prepared_statements),
           ARRAY(SELECT name FROM pg_cursors WHERE name <> ''),
           ARRAY(SELECT pg_listening_channels())"""


def session_behind(pooler):
    with psycopg.connect(pooler.dsn, autocommit=True, prepare_threshold=None) as client:
        return client.execute(SESSION).fetchone()


@pytest.fixture
def pooler(db, folder):
    require("PgBouncer", pgbouncer.why_unavailable())
    db.execute((EXAMPLES / "tables.sql").read_text())
    db.execute(f"ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo'")
    call(db, "create_sink", "bus", "file", {"path": str(folder / "events")})
    with pgbouncer.PgBouncer(db) as running:
        yield running


def test_status(db, pooler):
    before = session_behind(pooler)
    report = json.loads(run_client("status", "--json", "-d", pooler.dsn).stdout)
    assert [database["name"] for database in report["databases"]] == [db.name]
    assert session_behind(pooler) == before

    assert "invalid --max-lag" in run_client("status", "-d", pooler.dsn, "--max-lag=soon").stderr
    assert session_behind(pooler) == before


def test_serve(pooler):
    before = session_behind(pooler)
    with Monitor("-d", pooler.dsn) as monitor:
        first = wait_until(lambda: (state := monitor.state())["databases"] and state)
        wait_until(lambda: monitor.state()["time"] > first["time"])
        assert session_behind(pooler) == before


@pytest.mark.parametrize("options", [[], ["--dry-run"], ["--prune"]], ids=str)
@pytest.mark.parametrize("name", ["operator-manifest.yaml", "publisher.yaml"])
def test_apply(db, pooler, folder, name, options):
    (folder / name).write_text(example(name, db))
    before = session_behind(pooler)
    result = run_client("apply", "-d", pooler.dsn, "-f", folder / name, "--sink=bus", *options)
    assert result.returncode == 0, result.stderr
    assert db.value("SELECT count(*) > 0 FROM outbox.streams") == ("--dry-run" not in options)
    assert session_behind(pooler) == before


def test_a_failed_apply(db, pooler, folder):
    (folder / "wrong.yaml").write_text(example("publisher.yaml", db).replace("c.name", "c.missing"))
    before = session_behind(pooler)
    assert "c.missing" in run_client("apply", "-d", pooler.dsn, "-f", folder / "wrong.yaml").stderr
    # PgBouncer replaces a server connection that was left inside a transaction.
    assert session_behind(pooler)[1:] == before[1:]
