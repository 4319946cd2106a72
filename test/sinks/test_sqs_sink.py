"""The sqs sink against moto, driven as a relay drives it. Every request's signature is checked."""

import hashlib
import json
import random

import pytest

from harness.sender import Sender, check
from harness.sqs import KEY_ID, SECRET_KEY, Sqs, error
from harness.web import HANG_UP, Reply


@pytest.fixture
def sqs(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Sqs() as server:
        yield server


@pytest.fixture
def queue(sqs):
    return sqs.create_queue()


def sender_to(sqs, queue, *, env=None, **options):
    return Sender("sqs", sqs.options(queue) | options, env=env)


def send_together(sender, bodies, keys=1000):
    sender.write([sender.message(str(body), key=str(at % keys)) for at, body in enumerate(bodies)])


def bodies(sqs, queue):
    return [message["Body"] for message in sqs.drain(queue)]


def failing(sqs, fails, code="InternalError", sender_fault=False, message="private"):
    """A step that fails some entries inside a 200, and stores the others."""

    def step(request):
        batch = request.json()
        failed = [entry for entry in batch["Entries"] if fails(entry)]
        batch["Entries"] = [entry for entry in batch["Entries"] if entry not in failed]
        result = (
            json.loads(sqs.forward(request.headers["X-Amz-Target"], batch).body) if batch["Entries"] else {}
        )
        reason = {"Code": code, "Message": message, "SenderFault": sender_fault}
        return Reply(200, result | {"Failed": [reason | {"Id": entry["Id"]} for entry in reversed(failed)]})

    return step


@pytest.mark.smoke
def test_events_go_in_batches_of_ten(sqs, queue):
    sent = [json.dumps({"n": n, "text": 'é"\\😀'}, ensure_ascii=False) for n in range(25)]
    with sender_to(sqs, queue) as sender:
        send_together(sender, sent)
        sender.wait_for_delivery()
    assert sorted(bodies(sqs, queue)) == sorted(sent) and not sender.causes
    assert sorted(len(request.json()["Entries"]) for request in sqs.requests) == [5, 10, 10]
    assert b"MessageGroupId" not in sqs.requests[0].body


def test_fifo_keeps_equal_events_in_order_and_drops_the_repeat(sqs):
    queue = sqs.create_queue(fifo=True)
    sqs.script.append(lambda r: sqs.forward(r.headers["X-Amz-Target"], r.json()) and Reply(500))
    with sender_to(sqs, queue) as sender:
        send_together(sender, ["1", "1"], keys=1)
        sender.wait_for_delivery()
    received = [message["Attributes"] for message in sqs.drain(queue)]
    assert [(a["MessageGroupId"], a["MessageDeduplicationId"][34:36]) for a in received] == [
        ("0", "01"),
        ("0", "02"),
    ]
    assert len(sqs.requests) == 3


def test_fifo_drops_no_other_event_with_the_same_uuid(sqs):
    queue, uuid = sqs.create_queue(fifo=True), "00000000-0000-4000-8000-000000000001"
    with sender_to(sqs, queue) as sender:
        for body, topic in [("1", "created"), ("2", "created"), ("2", "paid"), ("2", "paid")]:
            sender.send(body, topic=topic, id=uuid, key="k")
            sender.wait_for_delivery()
    assert bodies(sqs, queue) == ["1", "2", "2"]


@pytest.mark.parametrize("receipt", [{}, {"MD5OfMessageBody": hashlib.md5(b"another").hexdigest()}])
def test_a_receipt_for_another_body_is_no_delivery(sqs, queue, receipt):
    sqs.script.append(Reply(200, {"Successful": [{"Id": "0", "MessageId": "m"} | receipt]}))
    with sender_to(sqs, queue) as sender:
        sender.send("1")
        sender.wait_for_delivery()
    assert bodies(sqs, queue) == ["1"] and "MD5" in sender.causes[0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("BatchRequestTooLong", "Batch requests cannot be longer than 262144 bytes"),
        ("InvalidParameterValue", "The request include parameter that is not valid for this queue type"),
    ],
)
def test_an_entry_is_not_rejected_for_its_batch_or_its_queue(sqs, queue, code, message):
    sqs.script.append(failing(sqs, lambda entry: entry["MessageBody"] == "2", code, True, message))
    with sender_to(sqs, queue) as sender:
        send_together(sender, [1, 2])
        sender.wait_for_answers()
    assert bodies(sqs, queue) == ["1", "2"] and not sender.rejected


def test_fifo_takes_any_key_and_id(sqs):
    queue = sqs.create_queue(fifo=True)
    keys = ["a b", "é", "x" * 129, ""]
    with sender_to(sqs, queue) as sender:
        for key in keys:
            sender.send(json.dumps(key), key=key, id="the same in each table")
        sender.send("null", id="7")
        sender.wait_for_delivery()
    groups = {json.loads(m["Body"]): m["Attributes"]["MessageGroupId"] for m in sqs.drain(queue)}
    assert groups == {key: hashlib.sha256(key.encode()).hexdigest() for key in keys} | {None: "7"}


@pytest.mark.smoke
def test_order_when_batches_half_fail(sqs):
    queue, chance = sqs.create_queue(fifo=True), random.Random(1)
    sqs.rule = failing(sqs, lambda _: chance.random() < 0.1)
    with sender_to(sqs, queue) as sender:
        send_together(sender, range(75), keys=25)
        sender.wait_for_delivery()
    arrived = list(map(int, bodies(sqs, queue)))
    assert sender.causes
    for key in range(25):
        assert [n for n in arrived if n % 25 == key] == list(range(key, 75, 25))


def test_characters_that_sqs_refuses_are_escaped(sqs, queue):
    payload = {"\uffff": "a\\\ufffe\uffff\ufffd"}
    with sender_to(sqs, queue) as sender:
        sender.send(json.dumps(payload, ensure_ascii=False))
        sender.wait_for_answers()
    [body] = bodies(sqs, queue)
    assert body == '{"\\uffff": "a\\\\\\ufffe\\uffff\ufffd"}' and json.loads(body) == payload
    assert not sender.causes


def test_no_header_is_lost(sqs, queue):
    odd = {"a b": "1", "AWS.x": "2", "a..b": "3", "empty": "", "control": "\1\uffff", "outbox-key": "4"}
    headers = {"lines": "é\r\n"} | odd | {f"h{n}": str(n) for n in range(12)}
    with sender_to(sqs, queue) as sender:
        sender.send("{}", key="k", headers=headers)
        sender.wait_for_delivery()
    [message] = sqs.drain(queue)
    attributes = {name: value["StringValue"] for name, value in message["MessageAttributes"].items()}
    assert len(attributes) == 10 and attributes.pop("outbox-key") == "k"
    packed = attributes.pop("outbox-headers")
    assert packed.isascii() and odd.items() <= json.loads(packed).items()
    assert attributes | json.loads(packed) == headers


def test_size_limits(sqs, queue):
    heavy = json.dumps('"' * 300_000)  # over 1 MB once it is escaped for the request
    with sender_to(sqs, queue) as sender:
        send_together(sender, [heavy, heavy, "x" * 2**20, "", "1"])
        sender.wait_for_answers()
    assert sorted(rejection.number for rejection in sender.rejected) == [3, 4]
    assert sorted(bodies(sqs, queue)) == [heavy, heavy, "1"] and not sender.causes


def test_the_queues_own_size_limit(sqs):
    queue = sqs.create_queue(MaximumMessageSize="1024")
    with sender_to(sqs, queue) as sender:
        send_together(sender, [1, "x" * 2000, 3])
        sender.wait_for_answers()
    assert [rejection.number for rejection in sender.rejected] == [2]
    assert sorted(bodies(sqs, queue)) == ["1", "3"]


@pytest.mark.parametrize(
    ("code", "sender_fault", "rejected"),
    [
        ("InternalError", False, []),
        ("KMS.ThrottlingException", True, []),
        ("SomethingNew", True, []),
        ("InvalidMessageContents", True, [2]),
        ("InvalidParameterValue", True, [2]),
    ],
)
def test_a_failure_inside_a_200(sqs, queue, code, sender_fault, rejected):
    sqs.script.append(failing(sqs, lambda entry: entry["MessageBody"] == "2", code, sender_fault))
    with sender_to(sqs, queue) as sender:
        send_together(sender, [1, 2, 3])
        sender.wait_for_answers()
    assert [(r.number, r.detail) for r in sender.rejected] == [(n, "private") for n in rejected]
    assert (sender.rejected[0].cause if rejected else sender.causes[0]).endswith(code)
    assert bodies(sqs, queue) == (["1", "3"] if rejected else ["1", "3", "2"])


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "InvalidMessageContents", "private"),
        error(400, "InvalidParameterValue", "Message must be shorter than 1024 bytes"),
        error(400, "BatchRequestTooLong"),
        Reply(413),
    ],
)
def test_a_refused_batch_is_narrowed_down(sqs, queue, reply):
    sqs.rule = lambda request: reply if b"poison" in request.body else None
    with sender_to(sqs, queue) as sender:
        send_together(sender, [1, 2, "poison", 4])
        sender.wait_for_answers()
    assert [r.number for r in sender.rejected] == [3] and "private" not in sender.rejected[0].cause
    assert sorted(bodies(sqs, queue)) == ["1", "2", "4"]


@pytest.mark.parametrize(
    "reply", [HANG_UP, Reply(503), Reply(200, {}), error(403, "RequestThrottled", "private")]
)
def test_an_outage_rejects_nothing(sqs, queue, reply):
    sqs.script.append(reply)
    with sender_to(sqs, queue) as sender:
        sender.send("1")
        sender.wait_for_delivery()
    assert sender.causes[0] and "private" not in sender.causes[0]
    assert bodies(sqs, queue) == ["1"]


def test_the_topic_can_choose_the_queue(sqs, queue):
    account, name = queue.rsplit("/", 1)
    with sender_to(sqs, account + "/{topic}") as sender:
        sender.send("1", topic="absent")
        sender.send("2", topic=name)
        assert "Queue" in sender.wait_for_outage("HTTP 400")
        assert sender.wait(lambda: sender.delivered) == [2] and not sender.rejected


def test_credentials_rotate(sqs, queue, tmp_path):
    files = {name: tmp_path / name for name in ("secret_access_key", "session_token")}
    for path in files.values():
        path.write_text("expired")
    sqs.session_token = "session/token+="
    with sender_to(sqs, queue, **{name: {"file": str(path)} for name, path in files.items()}) as sender:
        sender.send("1")
        sender.wait_for_outage("SignatureDoesNotMatch; check the credentials and the clock")
        files["secret_access_key"].write_text(SECRET_KEY)
        files["session_token"].write_text(sqs.session_token)
        sender.wait_for_delivery()


@pytest.mark.parametrize("token", ["", "session"])
def test_credentials_from_the_environment(sqs, queue, token):
    sqs.session_token = token or None
    env = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_SESSION_TOKEN": token}
    options = {"access_key_id": None, "secret_access_key": None, "credentials_from_environment": True}
    with sender_to(sqs, queue, env=env, **options) as sender:
        sender.send("1")
        sender.wait_for_delivery()
    assert bodies(sqs, queue) == ["1"]


@pytest.mark.parametrize(
    ("host", "known"),
    [
        ("sqs.eu-central-1.amazonaws.com", True),
        ("eu-central-1.queue.amazonaws.com", True),
        ("vpce-1a.sqs.eu-central-1.vpce.amazonaws.com", True),
        ("sqs.internal.invalid", False),
    ],
)
def test_the_region_comes_from_the_url(sqs, host, known):
    # --check opens no connection.
    verdict = check("sqs", sqs.options(f"https://{host}/1/queue") | {"region": None, "endpoint": sqs.url})
    assert ("public_options" in verdict) == known


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": "eu:s3"}, 'cannot be "eu:s3"'),
        ({"access_key_id": None}, '"access_key_id" is required'),
        ({"credentials_from_environment": True}, "contradicts"),
        ({"queue_url": "http://127.0.0.1/"}, "not the URL of a queue"),
        ({"token": "a"}, "unknown option"),
    ],
)
def test_bad_options(sqs, options, message):
    assert message in check("sqs", sqs.options(sqs.url + "/1/queue") | options)["error"]["message"]
