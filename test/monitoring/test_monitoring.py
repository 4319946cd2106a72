"""pg_outbox status and pg_outbox serve, as a role that has only pg_monitor."""

import html
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from conftest import require
from harness import machine
from harness.cluster import Cluster
from harness.monitor import Monitor, browse, client_environment, find_chromium
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until
from harness.web import Receiver, Reply

ODD_NAME = '<img src=x onerror=alert(1)>\x1b[2J\\\n"é'
ODD_TABLE = '"' + ODD_NAME.replace('"', '""') + '"'
SECRET = "hush-hush"
RULES = machine.ROOT / "examples/prometheus/alerts.yml"


def as_watcher(cluster):
    return ["-h", str(cluster.folder), "-p", str(cluster.port), "-U", "watcher"]


def run(*arguments):
    command = [machine.program("pg_outbox"), *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, check=False, env=client_environment(), timeout=60
    )


def status(cluster, *arguments):
    return run("status", *as_watcher(cluster), *arguments)


def add_troubles(db, receiver):
    """A blocked stream, a failing publisher and a backfill that stands at a quarter, all near a secret."""
    db.execute(f"CREATE TABLE {ODD_TABLE} AS SELECT generate_series(1, 8) AS id, '{SECRET}' AS word")
    db.execute(f"ALTER TABLE {ODD_TABLE} ADD PRIMARY KEY (id); SELECT pg_stat_force_next_flush()")
    call(db, "capture", ODD_TABLE, "odd")
    call(db, "create_sink", "hook", "http", {"url": f"{receiver.url}/{SECRET}", "token": SECRET})
    call(db, "create_stream", "stuck", "hook", "{odd}", filter=f'$.key != "{SECRET}"')
    query = f"SELECT 'k' AS key, to_jsonb(word::int) AS payload FROM {ODD_TABLE} WHERE $1 < $2"
    call(db, "create_publisher", "daily", "odd", query, "2020-01-01", "1 day")
    with db.connect() as locker:
        locker.execute(f"BEGIN; SELECT FROM {ODD_TABLE} WHERE id = 3 FOR UPDATE")
        call(db, "backfill", ODD_TABLE, "odd")
        wait_until(lambda: db.value("SELECT rows_done = 2 FROM outbox.backfills"))
        call(db, "pause_backfill", ODD_TABLE, "odd")
    db.wait_for_state("stuck", "blocked")
    wait_until(lambda: db.value("SELECT failures FROM outbox.publishers"))


@pytest.fixture(scope="module")
def scene():
    """A healthy database `good`, and `bad`."""
    folder = machine.lasting_folder()
    with ExitStack() as stack:
        receiver = stack.enter_context(Receiver())
        receiver.rule = Reply(400, SECRET.encode())
        cluster = stack.enter_context(Cluster({"max_slot_wal_keep_size": "1GB"}))
        good = stack.enter_context(cluster.create_database("good"))
        good.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CREATE ROLE stranger LOGIN")
        call(good, "create_event_type", "a")
        stream = FileStream(good, folder, name="flowing")
        emit_numbers(good, "a", 1, 1234)
        stream.start()
        add_troubles(stack.enter_context(cluster.create_database("bad")), receiver)
        yield cluster


@pytest.fixture(scope="module")
def promtool():
    found = subprocess.run(
        [machine.ROOT / "scripts/find-promtool"], capture_output=True, text=True, check=False
    )
    require("promtool", found.returncode and found.stderr)
    return found.stdout.strip()


def test_status_shows_every_database(scene):
    result = status(scene)
    assert result.returncode == 1
    assert re.search(r"^good +flowing +streaming +flowing +1,234 ", result.stdout, re.MULTILINE)
    assert re.search(r"^bad +stuck +blocked +hook +0 ", result.stdout, re.MULTILINE)
    assert re.search(r"paused +\[#{5}\.{15}\] +25\.0% +2 +8$", result.stdout, re.MULTILINE)
    assert re.search(r"^bad +daily +retrying +0 +2020-01-01 00:00:00 ", result.stdout, re.MULTILINE)
    assert "    SELECT outbox.skip_event('stuck', " in result.stdout
    assert result.stdout.endswith("Unhealthy: 2 streams in 2 databases, 2 errors, 1 warning.\n")
    assert "\\x1b[2J\\\\x0a" in result.stdout and "\x1b" not in result.stdout


@pytest.mark.parametrize("user", ["watcher", "postgres"])
def test_json_keeps_names_and_has_no_secret(scene, user):
    printed = run("status", *as_watcher(scene)[:-1], user, "--json").stdout
    snapshot = json.loads(printed)
    assert snapshot["health"] == "error" and SECRET not in printed
    assert [problem["problem"] for problem in snapshot["problems"]] == [
        "publisher_failing",
        "stream_blocked",
        "backfill_paused",
    ]
    assert snapshot["streams"][0]["sources"][0]["table"] == f"public.{ODD_TABLE}"
    assert "22P02" in snapshot["publishers"][0]["runs"][0]["error"]


def test_exit_status(scene):
    healthy = status(scene, "-d", "good", "--strict")
    assert (healthy.returncode, healthy.stdout.splitlines()[-1]) == (0, "Healthy: 1 stream in database good.")
    with scene.database("good") as db:
        call(db, "pause_stream", "flowing")
        codes = [status(scene, "-d", "good", *more).returncode for more in ([], ["--strict"])]
        call(db, "resume_stream", "flowing")
        db.wait_for_delivery("flowing")
    assert codes == [0, 1]

    for result, code, words in [
        (status(scene, "-d", "postgres"), 1, 'not installed in database "postgres"'),
        (status(scene, "-d", "missing"), 2, "does not exist"),
        (status(scene, "--max-lag", "soon"), 1, 'invalid --max-lag "soon"'),
        (run("status", *as_watcher(scene)[:-1], "stranger"), 1, "GRANT pg_monitor TO stranger"),
        (run("status", "--json", "-h", "127.0.0.1", "-p", str(machine.free_port())), 2, '"unreachable"'),
    ]:
        assert result.returncode == code and words in result.stdout + result.stderr, result


def test_a_frozen_server_fails_the_health_check(db):
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted AND relation = 'outbox._streams'::regclass"
    waiting += " AND pid IN (SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend')"
    with db.connect() as locker, ThreadPoolExecutor() as pool:
        locker.execute("BEGIN; LOCK outbox._streams")
        check = pool.submit(run, "status", "-d", db.dsn)
        backend = wait_until(lambda: db.column(waiting))[0]
        os.kill(backend, signal.SIGSTOP)
        try:
            result = check.result()
        finally:
            os.kill(backend, signal.SIGCONT)
    assert result.returncode == 1
    assert "the server did not answer within 12 seconds" in result.stdout


def test_watch_measures_rates(scene):
    command = [machine.program("pg_outbox"), "status", *as_watcher(scene), "-d", "good", "--watch", "--json"]
    with (
        subprocess.Popen(
            [*command, "--interval=0.1"], stdout=subprocess.PIPE, env=client_environment()
        ) as watch,
        scene.database("good") as db,
    ):
        try:
            assert json.loads(watch.stdout.readline())["streams"][0]["rate"] is None
            emit_numbers(db, "a", 1, 10)
            wait_until(lambda: json.loads(watch.stdout.readline())["streams"][0]["rate"])
        finally:
            watch.terminate()


def test_metrics_and_alert_rules(scene, promtool):
    with Monitor(*as_watcher(scene)) as monitor:
        code, metrics = monitor.request("/metrics")
    assert code == 200 and SECRET not in metrics
    machine.run(promtool, "check", "metrics", input=metrics)
    assert {
        "pg_outbox_up 1",
        "pg_outbox_healthy 0",
        'pg_outbox_stream_state{database="bad",stream="stuck",state="blocked"} 1',
        'pg_outbox_stream_state{database="bad",stream="stuck",state="streaming"} 0',
        'pg_outbox_problems{database="bad",severity="error",problem="publisher_failing",object="daily"} 1',
    } <= set(metrics.splitlines())
    assert re.search(r'^pg_outbox_backfill_done_rows\{.*\\\\\\n\\"\\"é.*\} 2$', metrics, re.MULTILINE)

    machine.run(promtool, "check", "rules", RULES)
    machine.run(promtool, "test", "rules", machine.ROOT / "test/monitoring/alerts_test.yml")
    served = set(re.findall(r"^# TYPE (\w+)", metrics, re.MULTILINE))
    assert set(re.findall(r"pg_outbox_\w+", RULES.read_text())) <= served
    assert served == set(re.findall(r"`(pg_outbox_\w+)`", (machine.ROOT / "docs/monitoring.md").read_text()))


def test_serve_refuses_what_it_should(scene):
    with Monitor(*as_watcher(scene), interval=60) as monitor:
        assert monitor.request("/health")[0] == 503
        assert monitor.request("/health", "POST")[0] == 405
        assert monitor.request("/missing")[0] == 404
        assert monitor.request("/state", Host="example.test")[0] == 403
        assert monitor.request("/state", Host="localhost:1")[0] == 200
        for address, words in [(monitor.address, "could not listen"), ("9478", "invalid"), (":1", "invalid")]:
            result = run("serve", *as_watcher(scene), "--listen", address)
            assert result.returncode == 1 and words in result.stderr
    assert "127.0.0.1:9478" in run("serve", "--help").stdout


def test_the_page_in_a_browser(scene):
    require("Chromium", not find_chromium() and "it is not on the PATH")
    with Monitor(*as_watcher(scene)) as monitor:
        wait_until(lambda: monitor.state()["streams"][0]["rate"] is not None)
        page = re.sub(r"(?s)<(script|style)>.*?</\1>", "", browse(monitor.url))
    text = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r' title="[^"]*"', "", page)))
    for shown in [
        "2 errors",
        "flowingstreaming",
        "stuckblocked",
        "25%",
        "dailyretrying",
        "outbox.skip_event(",
    ]:
        assert shown in text
    assert f"public.{ODD_TABLE}→odd→hook" in text and "stream stuck in bad" in text
    assert page.count("<polyline") == 4 and "width: 25%" in page
    assert "<img" not in re.sub(r' title="[^"]*"', "", page) and SECRET not in page


@pytest.mark.smoke
def test_serve_outlasts_the_server(make_cluster, folder):
    cluster = make_cluster()
    db = cluster.create_database()
    db.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    FileStream(db, folder).start()
    with Monitor(*as_watcher(cluster)) as monitor:
        assert monitor.request("/health")[0] == 200
        cluster.stop()
        wait_until(lambda: "pg_outbox_up 0" in monitor.request("/metrics")[1])
        assert monitor.request("/health")[0] == 503
        cluster.start()
        wait_until(lambda: monitor.request("/health")[0] == 200)
        state = monitor.state()
        lags = [lag for _, _, lag in state["streams"][0]["history"]]
        assert lags[0] is not None and None in lags
        assert "server" in [error["source"] for error in state["errors"]]
