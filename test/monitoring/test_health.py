"""For each way that events can stop, diagnose(), `pg_outbox status`, /health and the page say so.

All ways are provoked at once in one database, each on a stream or table of its own, beside streams that flow.
"""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import ExitStack

import pytest
from confluent_kafka import KafkaError

from conftest import require
from harness import machine
from harness.cluster import Cluster
from harness.mock_kafka import MockKafka
from harness.monitor import Monitor, browse, client_environment, find_chromium, text_of_page
from harness.nakadi import Nakadi
from harness.races import freeze
from harness.sqs import Sqs, error
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until
from harness.web import SILENCE, Receiver, Reply

MAX_LAG = "3s"
SINKS = ("http", "kafka", "nakadi", "sqs")
ON_ERROR = ("retry", "dead_letter", "skip")
SILENT = r"has not answered since \d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"

# What the sink does: the problem, and for each kind of sink a pattern for the cause.
SINK_FAULTS = {
    "down": ("stream_retrying", dict.fromkeys(SINKS, "(?i)connect")),
    "hung": (
        "stream_retrying",
        dict.fromkeys(SINKS, SILENT) | {"kafka": "(not acknowledge|Timed out).*waited for"},
    ),
    "unauthorized": (
        "stream_retrying",
        {"http": "401", "kafka": "AUTHORIZATION", "nakadi": "401", "sqs": "SignatureDoesNotMatch"},
    ),
    "missing_topic": (
        "stream_retrying",
        {"http": "404", "kafka": "kafka.missing_topic", "nakadi": "nakadi.missing_topic", "sqs": "(?i)exist"},
    ),
}
REJECTIONS = {
    "http": "422",
    "kafka": "INVALID_RECORD",
    "nakadi": "validating",
    "sqs": "InvalidMessageContents",
}
SINK_FAULTS |= {
    "retry": ("stream_blocked", REJECTIONS),
    "dead_letter": ("dead_letters", REJECTIONS),
    "skip": ("events_skipped", REJECTIONS),
}

# The object, its problem, and a pattern for the message. All are errors.
WAYS = [
    *(
        (f"{sink}.{fault}", problem, causes[sink])
        for fault, (problem, causes) in SINK_FAULTS.items()
        for sink in SINKS
    ),
    ("slow_sink", "stream_lagging", "behind"),
    ("unwritable_file", "stream_retrying", "No such file"),
    ("hung_sender", "stream_retrying", SILENT),
    ("hung_relay", "stream_lagging", "behind"),
    ("locked_catch_up", "stream_lagging", "lock"),
    ("failing_filter", "events_skipped", "filter"),
    ("one_type_of_two", "events_skipped", "422"),
    ("paused", "stream_paused", "have waited"),
    ("mistyped", "unmatched_pattern", r"odrer\.\*"),
    ("revoked_sink", "stream_stopped", "may not use its sink"),
    ("dropped_owner", "stream_stopped", "owner was dropped"),
    ("lost_slot", "stream_stopped", "slot"),
    ("unreadable", "outbox_unreadable", "may no longer read"),
    ("public.disabled", "disabled_trigger", "no events"),
    ("public.subscribed", "disabled_trigger", "subscription"),
    ("public.keyless", "no_key", "bad events"),
    ("failing_publisher", "publisher_failing", "22012"),
    ("paused_publisher", "publisher_paused", "2020-01-01"),
    ("locked_publisher", "publisher_waiting", "lock"),
    ("held_publisher", "publisher_waiting", "cannot end its window"),
    ("public.failing_backfill", "backfill_failing", "22012"),
    ("public.locked_backfill", "backfill_waiting", "lock"),
]
# No event is late or lost.
WARNINGS = [
    ("paused_and_idle", "stream_paused", "paused"),
    ("stray_bad_event", "events_skipped", "422"),
    ("public.uncovered_outbox", "no_stream", "nowhere"),
    ("public.paused_backfill", "backfill_paused", "paused"),
]
FLOWING = [*(f"{sink}.fine" for sink in SINKS), "stray_bad_event", "tables"]


def find(problems, name, problem, pattern, severity="error"):
    wanted = (name, problem, severity)
    matching = (row for row in problems if (row["object"], row["problem"], row["severity"]) == wanted)
    return next((row for row in matching if re.search(pattern, row["message"])), None)


def watching(cluster):
    return ["-h", str(cluster.folder), "-p", str(cluster.port), "-U", "watcher", f"--max-lag={MAX_LAG}"]


def status(cluster, *arguments):
    command = [machine.program("pg_outbox"), "status", *watching(cluster), *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, check=False, env=client_environment(), timeout=60
    )


class Views:
    """What each of the four shows to a role that has only pg_monitor."""

    def __init__(self, cluster, diagnosis):
        require("Chromium", not find_chromium() and "it is not on the PATH")
        self.diagnosis = diagnosis
        self.printed = status(cluster)
        with Monitor(*watching(cluster), interval=60) as monitor:
            code, body = monitor.request("/health")
            self.health = code, json.loads(body)["problems"]
            self.streams = monitor.state()["streams"]
            self.page = text_of_page(browse(monitor.url))

    def assert_all_show(self, name, problem, pattern, severity="error"):
        row = find(self.diagnosis, name, problem, pattern, severity)
        assert row, [each for each in self.diagnosis if each["object"] == name]
        # Times and sizes move on between two looks.
        opening = re.escape(re.split(r"\d", row["message"])[0])
        assert self.printed.returncode == 1
        assert re.search(f"^{severity}: {opening}", self.printed.stdout, re.MULTILINE)
        assert self.health[0] == 503 and find(self.health[1], name, problem, pattern, severity)
        assert re.search(severity + opening, self.page) and "Healthy" not in self.page


def await_problems(db, expected, timeout=30):
    """Waits until all that is expected shows. What does not is left for its test to report."""
    watcher = db.connect("watcher")
    diagnosis = []

    def shows_all():
        diagnosis[:] = watcher.dicts("SELECT * FROM outbox.diagnose(%s)", [MAX_LAG])
        return all(find(diagnosis, *each) for each in expected)

    try:
        wait_until(shows_all, timeout)
    except AssertionError:
        print(diagnosis)
    return diagnosis


def look(db, expected, timeout=30):
    return Views(db.cluster, await_problems(db, expected, timeout))


class Sinks:
    """Each method gives the options of a sink of its kind that has a fault."""

    def __init__(self, stack):
        self.stack = stack
        # Bound, so that nothing else can be there, but not listening.
        self.closed = stack.enter_context(socket.socket())
        self.closed.bind(("127.0.0.1", 0))
        self.nobody = f"127.0.0.1:{self.closed.getsockname()[1]}"
        self.webhook = stack.enter_context(Receiver())
        self.webhook.rule = self.answer_webhook
        self.bus = stack.enter_context(Nakadi())
        self.bus.tokens.add("right")
        self.bus.stores = lambda event: event["data_type"] != "nakadi.hung"
        self.bus.storage_timeout = 600
        self.queues = stack.enter_context(Sqs())
        self.queue_replies = {}
        self.queues.rule = lambda request: self.queue_replies.get(request.json()["QueueUrl"])

    def answer_webhook(self, request):
        fault = request.path.removeprefix("/")
        if fault == "slow":
            self.webhook.closing.wait(0.5)
        if fault in ON_ERROR or (fault == "picky" and b'"bad"' in request.body):
            return Reply(422)
        return {"hung": SILENCE, "unauthorized": Reply(401), "missing_topic": Reply(404)}.get(fault)

    def http(self, fault):
        return {"url": f"http://{self.nobody}" if fault == "down" else f"{self.webhook.url}/{fault}"}

    def kafka(self, fault):
        if fault == "down":
            return {"bootstrap.servers": self.nobody}
        mock = self.stack.enter_context(MockKafka())
        mock.add_topic(f"kafka.{fault}")
        if fault == "hung":
            mock.delay_answers(600)
        elif fault == "missing_topic":
            mock.fail_topic(f"kafka.{fault}", KafkaError.UNKNOWN_TOPIC_OR_PART)
        elif fault != "fine":
            code = KafkaError.INVALID_RECORD if fault in ON_ERROR else KafkaError.TOPIC_AUTHORIZATION_FAILED
            mock.fail_produce_requests(*[code] * 1000)
        return {"bootstrap.servers": mock.bootstrap}

    def nakadi(self, fault):
        if fault != "missing_topic":
            self.bus.create_event_type(
                f"nakadi.{fault}", schema={"required": ["x"]} if fault in ON_ERROR else {}
            )
        url = f"http://{self.nobody}" if fault == "down" else self.bus.url
        return {"url": url, "token": "wrong" if fault == "unauthorized" else "right"}

    def sqs(self, fault):
        queue = {"down": f"http://{self.nobody}", "missing_topic": self.queues.url}.get(fault)
        queue = f"{queue}/123456789012/missing" if queue else self.queues.create_queue()
        if fault == "hung" or fault in ON_ERROR:
            self.queue_replies[queue] = SILENCE if fault == "hung" else error(400, "InvalidMessageContents")
        return self.queues.options(queue) | (
            {"secret_access_key": "wrong"} if fault == "unauthorized" else {}
        )


def declare_streams(db, sinks, folder):
    """Each has an event type and a sink of its name."""

    def stream(name, kind="file", sink=None, **settings):
        call(db, "create_event_type", name)
        call(db, "create_sink", name, kind, sink or {"path": str(folder / name)})
        call(db, "create_stream", name, name, [f"{name}*"], **settings)

    for sink in SINKS:
        for fault in ["fine", *SINK_FAULTS]:
            options = getattr(sinks, sink)(fault)
            if fault == "hung" and sink != "kafka":
                options["timeout_ms"] = 600_000
            stream(f"{sink}.{fault}", sink, options, on_error=fault if fault in ON_ERROR else "retry")
    stream("slow_sink", "http", sinks.http("slow"))
    stream("unwritable_file", sink={"path": str(folder / "missing" / "file")})
    stream("failing_filter", filter='$.payload.n > "text"', on_error="skip")
    stream("lost_slot", options={"on_slot_loss": "stop"})
    for name in ("one_type_of_two", "stray_bad_event"):
        stream(name, "http", sinks.http("picky"), on_error="skip")
    call(db, "create_event_type", "one_type_of_two.other")
    for name in ("hung_sender", "hung_relay", "locked_catch_up", "paused", "mistyped", "tables"):
        stream(name)
    call(db, "create_sink", "idle", "file", {"path": str(folder / "idle")})
    call(db, "create_stream", "paused_and_idle", "idle", ["mistyped"])
    for name in ("revoked_sink", "dropped_owner", "unreadable"):
        stream(name)
        db.execute(f"CREATE ROLE {name}; GRANT SELECT ON {name}_outbox TO {name}")
        call(db, "grant_sink", name, name)
        call(db, "alter_stream", name, owner=name)


def declare_tables(db):
    for table in (
        "disabled",
        "subscribed",
        "copied",
        "keyless",
        "failing_backfill",
        "locked_backfill",
        "paused_backfill",
    ):
        db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (0)")
        call(db, "register_cdc" if table == "keyless" else "capture", table, f"tables.{table}")
    db.execute("CREATE TABLE busy ()")


def subscribe(db, *tables):
    """To tables in another database. Nothing needs to flow, so there is no slot and no worker."""
    with db.cluster.database() as source:
        for table in tables:
            source.execute(f"CREATE TABLE {table} ()")
        source.execute(f"CREATE PUBLICATION p FOR TABLE {', '.join(tables)}")
        options = "enabled = false, create_slot = false, slot_name = NONE, copy_data = false"
        dsn = source.dsn.replace("'", "''")
        db.execute(f"CREATE SUBSCRIPTION s CONNECTION '{dsn}' PUBLICATION p WITH ({options})")


def break_streams(db, stack):
    for name in ("paused", "paused_and_idle", "lost_slot", "locked_catch_up"):
        call(db, "pause_stream", name)
        wait_until(lambda: db.status(name)["relay_pid"] is None)  # noqa: B023
    db.execute("SELECT pg_drop_replication_slot(%s)", [db.status("lost_slot")["slot_name"]])
    call(db, "resume_stream", "lost_slot")
    db.wait_for_state("lost_slot", "stopped")
    # The stream that stops makes a new slot, which an open transaction would hold up.
    wait_until(
        lambda: "ends at" in db.status("lost_slot")["last_error"], explain=lambda: db.status("lost_slot")
    )
    call(db, "create_event_type", "late")
    emit_numbers(db, "late", 1, 1)
    call(db, "alter_stream", "locked_catch_up", event_types=["locked_catch_up", "late"])
    call(db, "alter_stream", "mistyped", event_types=["odrer.*"])
    call(db, "revoke_sink", "revoked_sink", "revoked_sink")
    db.execute("DROP OWNED BY dropped_owner; DROP ROLE dropped_owner")
    db.execute("REVOKE SELECT ON unreadable_outbox FROM unreadable")

    call(db, "emit", "one_type_of_two", '"bad"')
    db.wait_for_delivery("one_type_of_two")
    emit_numbers(db, "one_type_of_two.other", 1, 1)
    emit_numbers(db, "slow_sink", 1, 1000)
    for name, process in [("hung_sender", "sender_pid"), ("hung_relay", "relay_pid")]:
        db.wait_for_delivery(name)
        pid = db.status(name)[process]
        if process == "relay_pid":
            freeze(db, pid)
        else:
            os.kill(pid, signal.SIGSTOP)
        stack.callback(os.kill, pid, signal.SIGCONT)
    db.execute("""
        SELECT outbox.emit(name, '{"n": 1}', key => 1) FROM outbox.streams
        WHERE name NOT IN ('mistyped', 'paused_and_idle', 'one_type_of_two')""")


def break_tables_and_jobs(db):
    db.execute("ALTER TABLE disabled DISABLE TRIGGER ALL; ALTER TABLE keyless REPLICA IDENTITY NOTHING")
    subscribe(db, "subscribed", "copied", "copied_tables_copied_outbox")
    call(db, "create_event_type", "uncovered")

    def publisher(name, payload, start="2020-01-01", tail=""):
        query = f"SELECT 'k' AS key, to_jsonb({payload}) AS payload {tail} WHERE $1 < $2"
        call(db, "create_publisher", name, "tables", query, start, "1 day")

    locker = db.connect()
    with db.connection.transaction():
        publisher("failing_publisher", "1 / id", tail="FROM failing_backfill")
        publisher("paused_publisher", "1")
        call(db, "pause_publisher", "paused_publisher")
        call(db, "backfill", "failing_backfill", "tables.failing_backfill", condition="1 / id = 1")
        call(db, "backfill", "paused_backfill", "tables.paused_backfill")
        call(db, "pause_backfill", "paused_backfill", "tables.paused_backfill")
        publisher("locked_publisher", "1", tail="FROM busy")
        call(db, "pause_publisher", "locked_publisher")
    locker.execute("BEGIN; LOCK busy, late_outbox; SELECT FROM locked_backfill FOR UPDATE")
    call(db, "resume_stream", "locked_catch_up")
    call(db, "resume_publisher", "locked_publisher")
    call(db, "backfill", "locked_backfill", "tables.locked_backfill")
    publisher("held_publisher", "1", db.value("SELECT now()::text"))


@pytest.fixture(scope="module")
def views():
    folder = machine.lasting_folder()
    settings = {"max_worker_processes": 80, "max_replication_slots": 80, "max_slot_wal_keep_size": "1GB"}
    settings |= {"outbox.publisher_interval": "200ms", "outbox.sender_timeout": "10min"}
    with ExitStack() as stack:
        sinks = Sinks(stack)
        cluster = stack.enter_context(Cluster(settings))
        db = stack.enter_context(cluster.create_database())
        db.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
        with db.connection.transaction():
            declare_tables(db)
            declare_streams(db, sinks, folder)
        for name in db.column("SELECT name FROM outbox.streams"):
            db.wait_for_delivery(name, 90)
        break_streams(db, stack)
        break_tables_and_jobs(db)
        await_problems(db, WAYS)
        # Last, since its warning expires.
        for payload in ('"bad"', '"good"'):
            call(db, "emit", "stray_bad_event", payload, key="k")
        return look(db, WAYS + [(*each, "warning") for each in WARNINGS], 10)


@pytest.mark.parametrize(("name", "problem", "pattern"), WAYS, ids=[way[0] for way in WAYS])
def test_events_that_stop_are_an_error(views, name, problem, pattern):
    views.assert_all_show(name, problem, pattern)


@pytest.mark.parametrize(("name", "problem", "pattern"), WARNINGS, ids=[way[0] for way in WARNINGS])
def test_what_holds_up_no_event_is_a_warning(views, name, problem, pattern):
    views.assert_all_show(name, problem, pattern, "warning")


def test_a_subscriber_that_gets_the_outbox_too_needs_no_trigger(views):
    assert [row for row in views.diagnosis if row["object"] == "public.copied"] == []


def test_only_streams_without_an_error_count_as_flowing(views):
    streams = views.streams
    assert sorted(stream["stream"] for stream in streams if stream["flowing"]) == sorted(FLOWING)
    assert f"Streams flowing{len(FLOWING)} of {len(streams)}" in views.page
    assert "mistypedstreamingnot flowing" in views.page and "http.skipstreamingnot flowing" in views.page


def test_a_server_that_lets_no_stream_run(make_cluster, folder):
    cluster = make_cluster({"max_replication_slots": 0, "max_worker_processes": 3})
    db = cluster.create_database()
    db.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    call(db, "create_event_type", "a")
    FileStream(db, folder)

    def assert_shown(*expected):
        seen = look(db, expected)
        for each in expected:
            seen.assert_all_show(*each)
        assert "Streams flowing0 of 1" in seen.page

    assert_shown(
        ("max_replication_slots", "too_few_slots", "is 0"),
        ("max_worker_processes", "too_few_workers", "is 3"),
    )
    cluster.reload({"outbox.enabled": "off"})
    assert_shown(("outbox.enabled", "disabled", "off"))
    cluster.configure({"shared_preload_libraries": None, "wal_level": "replica"})
    cluster.restart()
    assert_shown(
        ("shared_preload_libraries", "not_preloaded", "preloaded"), ("wal_level", "wal_level", "replica")
    )


def test_a_database_that_the_watcher_may_not_enter(make_cluster, folder):
    cluster = make_cluster({"max_slot_wal_keep_size": "1GB"}, plugins=["pg_outbox"])
    shop, _ = cluster.create_database("shop"), cluster.create_database("other")
    shop.execute("CREATE DATABASE private")
    shop.execute(
        "CREATE ROLE watcher LOGIN IN ROLE pg_monitor; REVOKE CONNECT ON DATABASE private FROM PUBLIC"
    )
    FileStream(shop, folder).start()
    with Monitor(*watching(cluster)) as monitor:
        assert monitor.request("/health")[0] == 200 and status(cluster, "--strict").returncode == 0
        for closing, opening in [
            ("REVOKE CONNECT ON DATABASE shop FROM PUBLIC", "GRANT CONNECT ON DATABASE shop TO PUBLIC"),
            ("ALTER DATABASE shop ALLOW_CONNECTIONS false", "ALTER DATABASE shop ALLOW_CONNECTIONS true"),
        ]:
            with cluster.database() as admin:
                admin.execute(closing)
                # A new process has never seen the database from inside.
                result = status(cluster, "--json")
                assert result.returncode == 1
                assert find(json.loads(result.stdout)["problems"], "shop", "not_observed", "cannot look")
                wait_until(lambda: monitor.request("/health")[0] == 503)
                assert find(monitor.state()["problems"], "shop", "not_observed", "cannot look")
                admin.execute(opening)
                wait_until(lambda: monitor.request("/health")[0] == 200)
