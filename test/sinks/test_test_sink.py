"""outbox.test_sink(), for every kind of sink."""

import time
from pathlib import Path

import psycopg
import pytest

from harness import machine
from harness.nakadi import Nakadi
from harness.sqs import Sqs, error
from harness.streams import call
from harness.web import SILENCE, Receiver, Reply


def try_sink(db, kind, options, topic=None):
    call(db, "create_sink", "k", kind, options, replace=True)
    return db.rows("SELECT * FROM outbox.test_sink('k', %s)", [topic])[0]


def assert_fails(verdict, words):
    assert verdict[0] is False and words in verdict[1], verdict


@pytest.mark.smoke
def test_a_file_is_neither_created_nor_changed(db, folder):
    path = folder / "events"
    assert try_sink(db, "file", {"path": str(path)}) == (True, f'file "{path}" can be created')
    assert not path.exists()
    path.write_text("half a li")
    assert_fails(try_sink(db, "file", {"path": str(folder / "missing/events")}), "No such file")
    machine.give_to_server(path).chmod(0o400)
    assert_fails(try_sink(db, "file", {"path": str(path)}), "Permission denied")
    path.chmod(0o600)
    assert try_sink(db, "file", {"path": str(path)})[0]
    assert path.read_text() == "half a li"


def test_kafka(db, kafka):
    options = {"bootstrap.servers": kafka.bootstrap}
    topic = kafka.create_topic(partitions=3)
    assert try_sink(db, "kafka", options) == (True, "Kafka answered, and has 1 broker")
    assert try_sink(db, "kafka", options, topic)[1].endswith(f'topic "{topic}" has 3 partitions')
    assert_fails(try_sink(db, "kafka", options, "never-made"), "UNKNOWN_TOPIC_OR_PART")
    assert_fails(try_sink(db, "kafka", options, "a b"), "not a valid Kafka topic name")
    assert kafka.count(topic) == 0
    closed = {"bootstrap.servers": f"127.0.0.1:{machine.free_port()}"}
    assert_fails(try_sink(db, "kafka", closed), "Connection refused")


def test_a_webhook_gets_options_with_its_credentials(db, folder):
    with Receiver() as receiver:
        options = {"url": receiver.url + "/hush-hush/{topic}", "token": "hush-token"}
        assert_fails(try_sink(db, "http", options), "name one with topic")
        assert try_sink(db, "http", options, "a/b")[0]
        [request] = receiver.requests
        assert (request.method, request.path, request.body) == ("OPTIONS", "/hush-hush/a%2Fb", b"")
        assert request.headers["Authorization"] == "Bearer hush-token"

        for status, expected in {
            405: True,
            501: True,
            302: False,
            401: False,
            404: False,
            503: False,
        }.items():
            receiver.rule = Reply(status, b"hush-token")
            ok, message = try_sink(db, "http", options, "t")
            assert (ok, str(status) in message, "hush" in message) == (expected, True, False)

        receiver.rule = None
        missing = {"file": str(folder / "missing")}
        for secret in ({"token": missing}, {"signing_secret": missing}, {"encryption_keys": {"a": missing}}):
            assert_fails(try_sink(db, "http", options | secret, "t"), "No such file")
    assert_fails(
        try_sink(db, "http", {"url": f"http://127.0.0.1:{machine.free_port()}"}), "Connection refused"
    )


def test_nakadi(db):
    with Nakadi() as nakadi, Receiver() as stranger:
        nakadi.create_event_type("order.changed")
        nakadi.clients["me"] = "hush"
        options = {
            "url": nakadi.url,
            "oauth2_token_url": nakadi.token_url,
            "oauth2_client_id": "me",
            "oauth2_client_secret": "hush",
        }
        assert try_sink(db, "nakadi", options) == (True, "Nakadi answered, and listed its event types")
        assert try_sink(db, "nakadi", options, "order.changed")[0]
        assert_fails(try_sink(db, "nakadi", options, "order.gone"), "does not exist")
        assert_fails(try_sink(db, "nakadi", options, "../x"), "not a valid name")
        assert_fails(try_sink(db, "nakadi", options | {"oauth2_client_secret": "wrong"}), "token endpoint")
        assert_fails(try_sink(db, "nakadi", {"url": nakadi.url}), "401")
        assert_fails(try_sink(db, "nakadi", {"url": stranger.url}), "not what Nakadi sends")
        assert not nakadi.batches()


def test_sqs(db):
    with Sqs() as sqs:
        queue = sqs.create_queue()
        options = sqs.options(queue)
        assert try_sink(db, "sqs", options) == (True, "SQS answered, and has the queue")
        assert_fails(try_sink(db, "sqs", sqs.options(queue + "x")), "Queue")
        assert_fails(try_sink(db, "sqs", options | {"secret_access_key": "wrong"}), "check the credentials")
        sqs.script.append(error(403, "AccessDenied"))
        ok, message = try_sink(db, "sqs", options)
        assert ok and "was not checked" in message
        assert sqs.drain(queue) == []


def test_silence_ends_with_the_timeout_or_a_cancel_and_leaves_no_process(db):
    backend = db.value("SELECT pg_backend_pid()")
    with Receiver() as receiver:
        receiver.rule = SILENCE
        call(db, "create_sink", "k", "http", {"url": receiver.url})
        start = time.monotonic()
        assert db.rows("SELECT * FROM outbox.test_sink('k', timeout => '300ms')") == [
            (False, "no answer within 0.3 s")
        ]
        db.execute("SET statement_timeout = '300ms'")
        with pytest.raises(psycopg.errors.QueryCanceled):
            db.execute("SELECT outbox.test_sink('k', timeout => '5min')")
        db.execute("RESET statement_timeout")
        assert time.monotonic() - start < 20
    assert Path(f"/proc/{backend}/task/{backend}/children").read_text() == ""


def test_only_those_who_may_use_a_sink_may_test_it(db, folder):
    call(db, "create_sink", "k", "file", {"path": str(folder / "events")})
    db.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    watcher = db.connect("watcher")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="may not stream to sink"):
        call(watcher, "test_sink", "k")
    call(db, "grant_sink", "k", "watcher")
    assert watcher.value("SELECT ok FROM outbox.test_sink('k')")

    with pytest.raises(psycopg.errors.UndefinedObject, match='Did you mean "k"'):
        call(db, "test_sink", "kk")
    for bad in ({"timeout": "0"}, {"timeout": "1 day"}, {"topic": ""}):
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            call(db, "test_sink", "k", **bad)
