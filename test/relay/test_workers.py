"""The launcher, schedulers, relays and senders: starting, failing and coming back."""

import os
import re
import signal
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pytest

from harness.stalling import StalledStream, slots, wait_for_error, wait_for_scheduler_steps
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until
from harness.web import Receiver


@pytest.fixture(scope="module")
def cluster(brisk_cluster):
    return brisk_cluster


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e")
    return db


def database_with_an_event(cluster):
    db = cluster.create_database()
    call(db, "create_event_type", "e")
    emit_numbers(db, "e", 1, 1)
    return db


def worker(db, kind):
    query = "SELECT pid FROM pg_stat_activity WHERE backend_type = %s AND coalesce(datname = %s, true)"
    return db.value(query, [f"pg_outbox {kind}", db.name])


def warnings(cluster, text):
    return [message for message in re.findall("WARNING:  (pg_outbox .*)", cluster.log()) if text in message]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def open_files(pid):
    """Without those that it closes meanwhile, as a relay does when it saves its slot."""
    targets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if int(link.name) > 2:
                targets.add(os.readlink(link))
    return targets


@pytest.mark.parametrize(
    ("setting", "lacking"),
    [
        ("wal_level", "replica"),
        ("shared_preload_libraries", ""),
        ("max_replication_slots", 0),
        ("max_worker_processes", 1),
    ],
)
def test_stream_names_the_setting_in_its_way_and_starts_once_it_is_changed(
    make_cluster, folder, setting, lacking
):
    cluster = make_cluster({setting: lacking, "max_logical_replication_workers": 0})
    with database_with_an_event(cluster) as db:
        stream = FileStream(db, folder)
        assert [notice for notice in db.notices if "cannot run yet" in notice and setting in notice]
        wait_for_error(db, "s", setting)
        emit_numbers(db, "e", 2, 2)
        if setting != "shared_preload_libraries":
            wait_until(lambda: warnings(cluster, setting), explain=cluster.log)
            assert not call(db, "wait_for_delivery", "s", "1s")
            messages = warnings(cluster, setting)
            assert len(set(messages)) == len(messages)

        cluster.configure(
            {setting: {"wal_level": "logical", "shared_preload_libraries": "pg_outbox"}.get(setting, 8)}
        )
        cluster.restart()
        assert stream.numbers() == [1, 2]
        assert stream.status()["last_error"] is None


@pytest.mark.parametrize(("setting", "for_one"), [("max_replication_slots", 1), ("max_worker_processes", 3)])
def test_stream_starts_when_another_makes_room(make_cluster, folder, setting, for_one):
    cluster = make_cluster({setting: for_one, "max_logical_replication_workers": 0})
    with database_with_an_event(cluster) as db:
        first = FileStream(db, folder, name="first").start()
        assert not db.notices
        second = FileStream(db, folder, name="second")
        assert setting in db.notices[0]
        wait_for_error(db, "second", setting)
        emit_numbers(db, "e", 2, 2)
        assert first.numbers() == [1, 2]
        wait_for_scheduler_steps(db, 0.5)

        call(db, "drop_stream", "first")
        assert second.numbers() == [1, 2]
        assert second.status()["last_error"] is None
        assert len(warnings(cluster, setting)) == 1


@pytest.mark.smoke
def test_streams_of_all_databases_come_back_without_a_client(make_cluster, folder):
    # Exactly enough workers, and no plugin allowed beyond the server's defaults.
    cluster = make_cluster({"max_worker_processes": 7, "max_logical_replication_workers": 0})
    streams = [FileStream(database_with_an_event(cluster), folder, name=name).start() for name in "abc"]
    for _ in range(3):
        cluster.create_database().close()

    for n, mode in enumerate(["fast", "immediate"], 2):
        cluster.reload({"outbox.enabled": "off"})
        for stream in streams:
            wait_until(lambda stream=stream: stream.status()["relay_pid"] is None)
            emit_numbers(stream.db, "e", n, n)
            stream.db.close()
        cluster.configure({"outbox.enabled": "on"})
        cluster.restart(mode)
        for stream in streams:
            wait_until(lambda s=stream, n=n: {"n": n} in [event["data"] for event in s.written()])
    assert not cluster.crashes()


def test_streams_start_when_their_database_takes_connections_again(db, folder):
    stream = FileStream(db, folder).start()
    with db.cluster.database() as admin:
        admin.execute(f"ALTER DATABASE {db.name} ALLOW_CONNECTIONS false")
        db.cluster.restart()
        wait_until(
            lambda: admin.value(
                "SELECT state = 'idle' FROM pg_stat_activity WHERE backend_type = 'pg_outbox launcher'"
            )
        )
        admin.execute(f"ALTER DATABASE {db.name} ALLOW_CONNECTIONS true")
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]


def test_relay_that_cannot_connect_is_tried_less_and_less_often(db, folder):
    def attempts():
        lines = re.findall(r"^(\S+ \S+) .* pg_outbox relay: FATAL", db.cluster.log(log_start), re.MULTILINE)
        return [datetime.fromisoformat(line) for line in lines]

    FileStream(db, folder).start()
    log_start = len(db.cluster.log())
    with db.cluster.database() as admin:
        admin.execute(f"ALTER DATABASE {db.name} ALLOW_CONNECTIONS false")
        db.execute("SELECT pg_terminate_backend(relay_pid) FROM outbox.status")
        wait_until(lambda: len(attempts()) >= 5)
        admin.execute(f"ALTER DATABASE {db.name} ALLOW_CONNECTIONS true")
    assert (attempts()[4] - attempts()[0]).total_seconds() > 1


@pytest.mark.parametrize("function", ["pg_terminate_backend", "pg_cancel_backend"])
@pytest.mark.parametrize("kind", ["launcher", "scheduler", "relay"])
def test_signalled_worker_carries_on_or_comes_back(db, folder, kind, function):
    stream = FileStream(db, folder).start()
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]
    pid = worker(db, kind)
    assert db.value(f"SELECT {function}({pid})")
    if function == "pg_terminate_backend":
        wait_until(lambda: worker(db, kind) not in (None, pid))
    emit_numbers(db, "e", 2, 2)
    assert stream.numbers() == [1, 2]

    # A stream in another database needs all three.
    other = database_with_an_event(db.cluster)
    try:
        assert FileStream(other, folder, name="other").numbers() == [1]
    finally:
        other.drop()
    stream.pause()
    stream.resume()
    emit_numbers(db, "e", 3, 3)
    assert stream.numbers() == [1, 2, 3]


def test_frozen_sender_is_replaced(make_cluster, folder):
    with database_with_an_event(make_cluster({"outbox.sender_timeout": "2s"})) as db:
        stream = FileStream(db, folder).start()
        frozen = stream.status()["sender_pid"]
        os.kill(frozen, signal.SIGSTOP)
        emit_numbers(db, "e", 2, 2)
        assert stream.numbers() == [1, 2]
        assert not is_alive(frozen)
        assert warnings(db.cluster, "stopped responding")
        assert not db.cluster.crashes()


@pytest.mark.smoke
def test_crashed_sender_is_replaced_and_holds_nothing_of_the_server(db, folder):
    emit_numbers(db, "e", 1, 1)
    stream = FileStream(db, folder).start()
    before = stream.status()
    os.kill(before["sender_pid"], signal.SIGKILL)
    emit_numbers(db, "e", 2, 2)
    assert stream.numbers() == [1, 2]

    # This one was started by a relay that had its WAL, tables and sockets open.
    after = stream.status()
    assert after["relay_pid"] == before["relay_pid"]
    assert after["sender_pid"] != before["sender_pid"]
    try:
        of_sender, of_relay = open_files(after["sender_pid"]), open_files(after["relay_pid"])
    except PermissionError:
        pytest.skip("this user may not list the descriptors of the server's processes")
    assert [target for target in of_relay if "pg_wal" in target]
    assert [target for target in of_sender if target.startswith("socket:")]
    assert not [target for target in of_sender if target.startswith(str(db.cluster.folder))]
    assert not [target for target in of_sender & of_relay if not target.startswith("anon_inode:")]


def test_no_sender_outlives_its_relay(make_cluster):
    cluster = make_cluster()
    with database_with_an_event(cluster) as db, Receiver() as receiver:
        stream = StalledStream(db, receiver)
        endings = [
            lambda relay: db.execute("SELECT pg_terminate_backend(%s)", [relay]),
            lambda relay: cluster.restart("immediate"),
            lambda relay: os.kill(relay, signal.SIGKILL),
        ]
        for end in endings:
            status = stream.wait_for_request()
            receiver.requests.clear()
            end(status["relay_pid"])
            wait_until(lambda sender=status["sender_pid"]: not is_alive(sender), 5)


@pytest.mark.smoke
def test_workers_ignore_the_settings_of_a_database(db, folder):
    db.execute("""
        CREATE ROLE keeper; CREATE SCHEMA trap;
        CREATE FUNCTION trap.spring(text, text) RETURNS boolean LANGUAGE sql RETURN length($1) / 0 = 1;
        CREATE OPERATOR trap.= (leftarg = text, rightarg = text, function = trap.spring)""")
    settings = {
        "search_path": "trap, pg_catalog",
        "role": "keeper",
        "default_transaction_read_only": "on",
        "default_transaction_isolation": "serializable",
        "default_transaction_deferrable": "on",
        "statement_timeout": "1",
        "lock_timeout": "1",
        "transaction_timeout": "1",
        "idle_in_transaction_session_timeout": "1",
        "idle_session_timeout": "1",
        "exit_on_error": "on",
        "client_encoding": "LATIN1",
        "DateStyle": "German",
        "IntervalStyle": "sql_standard",
        "TimeZone": "'Asia/Kathmandu'",
        "bytea_output": "escape",
        "extra_float_digits": "-10",
        "standard_conforming_strings": "off",
        "quote_all_identifiers": "on",
        "array_nulls": "off",
        "transform_null_equals": "on",
        "work_mem": "64",
    }
    known = db.column("SELECT name FROM pg_settings") + ["role"]
    start = len(db.cluster.log())
    try:
        for name in filter(known.__contains__, settings):
            db.execute(f"ALTER DATABASE {db.name} SET {name} = {settings[name]}")
        # Workers of an earlier start would not have these settings.
        wait_until(lambda: worker(db, "scheduler") is None)
        call(db, "alter_event_type", "e", retention="1 ms")
        call(db, "emit", "e", {"n": "\u20ac"})
        call(db, "emit", "e", {"n": 1})
        stream = FileStream(db, folder, filter='strict $.payload.n != "x"', on_error="dead_letter").start()
        call(db, "emit", "e", {"n": "\u00e9"})
        assert stream.numbers() == ["\u20ac", "\u00e9"]
        assert db.column("SELECT payload::jsonb FROM outbox.dead_letters") == [{"n": 1}]
        stream.drop_slot()
        stream.resume()
        stream.start()
        wait_until(lambda: db.value("SELECT count(*) FROM e_outbox") == 0)
        call(db, "drop_stream", "s", force=True)
        wait_until(lambda: not slots(db))
    finally:
        db.execute(f"ALTER DATABASE {db.name} RESET ALL")
    assert "cannot run" not in db.cluster.log(start)
    assert "FATAL" not in db.cluster.log(start)
