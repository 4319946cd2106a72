"""Encrypted streams, read with the consumer that the documentation shows."""

import base64
import hmac
import json
import os
import re

import psycopg
import pytest
from cryptography.exceptions import InvalidTag

from harness import machine
from harness.sender import Sender, check
from harness.sqs import Sqs
from harness.streams import call, emit_numbers
from harness.waiting import wait_until
from harness.web import Reply

KEYS = {"old": os.urandom(32), "new": os.urandom(32)}
OLD, NEW = base64.b64encode(KEYS["old"]).decode(), KEYS["new"].hex()
WITH_KEYS = {"encryption_keys": {"old": OLD, "new": NEW}}
USE_OLD = {"encryption_key": "old"}

_consumer = {}
exec(re.search(r"```python\n(.*?)```", (machine.ROOT / "docs/encryption.md").read_text(), re.S)[1], _consumer)
decrypt = _consumer["decrypt"]


def opened(request):
    return decrypt(request.body, {name: value.encode() for name, value in request.headers.items()}, KEYS)


def test_a_kafka_consumer_follows_a_rotation(db, kafka):
    topic = kafka.create_topic()
    call(db, "create_event_type", "e")
    call(
        db,
        "create_sink",
        "bus",
        "kafka",
        {"bootstrap.servers": kafka.bootstrap, "encryption_keys": {"old": OLD}},
    )
    call(db, "create_stream", "s", "bus", "{*}", topic=topic, options=USE_OLD)
    emit_numbers(db, "e", 1, 600)
    db.wait_for_delivery("s")
    call(db, "alter_sink", "bus", {"encryption_keys": {"new": NEW}})
    call(db, "alter_stream", "s", options={"encryption_key": "new"})
    call(db, "alter_sink", "bus", {"encryption_keys": {"old": None}})
    emit_numbers(db, "e", 601, 610)

    records = kafka.consume(topic, 610)
    assert [json.loads(decrypt(r.value, r.headers, KEYS))["n"] for r in records] == list(range(1, 611))
    assert [r.headers["encryption-key-id"] for r in records] == [b"old"] * 600 + [b"new"] * 10
    assert len({r.value[:12] for r in records}) == 610
    with pytest.raises(InvalidTag):
        decrypt(records[0].value, records[-1].headers, KEYS)
    assert db.value("SELECT options -> 'encryption_keys' FROM outbox.sinks") == {"new": "********"}


def test_tombstones_empty_bodies_forged_headers_and_sizes(kafka):
    topic = kafka.create_topic()
    options = {"bootstrap.servers": kafka.bootstrap, "message.max.bytes": 1000} | WITH_KEYS
    with Sender("kafka", options, body_options=USE_OLD) as sender:
        for body in (None, "", "x" * 1000):
            sender.send(body, topic=topic, key="k", headers={"encryption-key-id": "new"})
        sender.wait_for_answers()
        assert [(r.number, r.detail) for r in sender.rejected] == [(3, "its body has 1028 bytes")]
    tombstone, empty = kafka.read_all(topic)
    assert [decrypt(r.value, r.headers, KEYS) for r in (tombstone, empty)] == [None, b""]
    assert tombstone.headers == {"header-encryption-key-id": b"new"}
    assert empty.headers == tombstone.headers | {"encryption-key-id": b"old"}


@pytest.mark.smoke
def test_webhooks_are_single_signed_and_keep_their_id(receiver):
    secret = "whsec_" + NEW
    options = {
        "url": receiver.url,
        "batch": True,
        "signing_secret": secret,
        "encryption_keys": {"old": {"env": "K"}},
    }
    for _ in range(2):
        with Sender("http", options, body_options=USE_OLD, env={"K": OLD}) as sender:
            sender.write(sender.message(body, key="k", id="7") for body in ("1", "2"))
            sender.wait_for_delivery()
    assert [opened(r) for r in receiver.accepted] == [b"1", b"2"] * 2
    ids = [r.headers["webhook-id"] for r in receiver.accepted]
    assert (ids[:2], len(set(ids)), len({r.body for r in receiver.accepted})) == (ids[2:], 2, 4)
    for request in receiver.accepted:
        headers = request.headers
        assert headers["Content-Type"] == "application/octet-stream"
        assert headers["encryption-content-type"] == "application/json"
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + request.body
        digest = hmac.digest(base64.b64decode(NEW), signed, "sha256")
        assert headers["webhook-signature"] == "v1," + base64.b64encode(digest).decode()


def test_sqs_gets_base64_and_the_key_id_despite_many_headers(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Sqs() as sqs:
        queue = sqs.create_queue(fifo=True)
        with Sender("sqs", sqs.options(queue) | WITH_KEYS, body_options=USE_OLD) as sender:
            sender.send('{"n": 1}', key="k", headers={f"h{n}": "v" for n in range(12)})
            sender.wait_for_delivery()
        [message] = sqs.drain(queue)
    headers = {name: value["StringValue"].encode() for name, value in message["MessageAttributes"].items()}
    assert decrypt(base64.b64decode(message["Body"]), headers, KEYS) == b'{"n": 1}'


@pytest.mark.smoke
def test_a_missing_key_is_an_outage_and_dead_letters_are_encrypted_too(db, receiver, folder):
    log_start = len(db.cluster.log())
    key_file = folder / "key"
    call(db, "create_event_type", "e")
    sink = {"url": receiver.url + "/{topic}", "encryption_keys": {"old": {"file": str(key_file)}}}
    call(db, "create_sink", "hook", "http", sink)
    options = USE_OLD | {"dead_letter_topic": "dead"}
    call(db, "create_stream", "s", "hook", "{*}", format="payload", on_error="dead_letter", options=options)
    emit_numbers(db, "e", 1, 3)
    assert "No such file" in db.wait_for_state("s", "retrying")["last_error"]
    key_file.write_text(OLD[:-4])
    machine.give_to_server(key_file)
    error = wait_until(lambda: re.search(".*not 32 bytes.*", db.status("s")["last_error"]))[0]
    assert (receiver.requests, OLD[:20] in error + db.cluster.log(log_start)) == ([], False)

    # The third event is refused, and so is its dead letter, which leaves the notice.
    receiver.rule = lambda request: Reply(400) if json.loads(opened(request)) == {"n": 3} else None
    key_file.write_text(OLD + "\n")
    db.wait_for_delivery("s")
    sent = [(r.path, json.loads(opened(r)).get("n")) for r in receiver.requests]
    assert sent == [("/e", 1), ("/e", 2), ("/e", 3), ("/dead", 3), ("/dead", None)]


@pytest.mark.parametrize(
    ("kind", "keys", "complaint"),
    [
        ("http", {"a": OLD[:-4]}, "not 32 bytes"),
        ("http", {"a": NEW[:-1] + "g"}, "not 32 bytes"),
        ("http", {OLD: "a"}, "invalid key id"),
        ("http", OLD, "must be an object"),
        ("file", {"a": OLD}, "cannot carry"),
        ("nakadi", {"a": OLD}, "cannot carry"),
    ],
    ids=range(6),
)
def test_bad_keys_are_refused_without_being_quoted(kind, keys, complaint):
    verdict = json.dumps(check(kind, {"url": "http://127.0.0.1", "encryption_keys": keys})["error"])
    assert (complaint in verdict, OLD[:20] in verdict, NEW[:20] in verdict) == (True, False, False)


def test_no_change_leaves_a_stream_without_its_key(db, receiver):
    call(db, "create_sink", "hook", "http", {"url": receiver.url} | WITH_KEYS)
    call(db, "create_sink", "plain", "http", {"url": receiver.url})
    call(db, "create_stream", "s", "hook", "{*}", options=USE_OLD)
    for change in (
        lambda: call(db, "alter_stream", "s", sink="plain"),
        lambda: call(db, "alter_stream", "s", options={"encryption_key": "other"}),
        lambda: call(db, "alter_sink", "hook", {"encryption_keys": {"old": None}}),
        lambda: call(db, "alter_sink", "hook", reset=["encryption_keys"]),
        lambda: call(db, "create_sink", "hook", "http", {"url": receiver.url}, replace=True),
    ):
        with pytest.raises(psycopg.errors.UndefinedObject, match="has no encryption key"):
            change()
    for not_an_id in (OLD, "", {"file": "/etc/key"}):
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="not the id of a key") as refusal:
            call(db, "alter_stream", "s", options={"encryption_key": not_an_id})
        assert OLD not in str(refusal.value)
