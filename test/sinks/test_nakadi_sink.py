"""The nakadi sink against the stand-in, driven as a relay drives it."""

import json
import random
import uuid

import pytest

from harness.nakadi import Nakadi, aborted_batch, item, problem
from harness.sender import Sender, check
from harness.web import HANG_UP, SILENCE, Receiver, Reply


@pytest.fixture
def nakadi():
    with Nakadi() as server:
        server.create_event_type("topic", "business", schema={"properties": {"n": {"type": "integer"}}})
        yield server


def sender_to(nakadi, *, batch_size=0, **options):
    return Sender("nakadi", {"url": nakadi.url} | options, batch_size=batch_size)


def event(n, **metadata):
    metadata = {"eid": str(uuid.uuid4()), "occurred_at": "2024-01-02T12:00:00Z"} | metadata
    return json.dumps({"metadata": metadata, "n": n}, ensure_ascii=False)


def send_together(sender, bodies, keys=1000):
    sender.write([sender.message(body, key=str(at % keys)) for at, body in enumerate(bodies)])


def stored(nakadi):
    return [event["n"] for event in nakadi.events("topic")]


@pytest.mark.smoke
@pytest.mark.parametrize("gzip", [False, True])
def test_events_go_in_batches(nakadi, gzip):
    with sender_to(nakadi, url=nakadi.url + "/", gzip=gzip, batch_size=10) as sender:
        sender.describe("topic")
        send_together(sender, map(event, range(25)))
        sender.wait_for_delivery()
        sender.wait(lambda: sender.descriptions)
    batches = nakadi.batches()
    assert sorted(stored(nakadi)) == list(range(25))
    assert sorted(len(batch.json()) for batch in batches) == [5, 10, 10]
    assert {batch.headers["Content-Encoding"] for batch in batches} == {"gzip" if gzip else None}
    flows = {event["metadata"]["flow_id"] for event in nakadi.events("topic")}
    assert len(flows) == 3 and all(flow.startswith("test-") for flow in flows)


def test_an_event_type_is_described_once_it_exists(nakadi):
    settings = {"cleanup_policy": "compact", "partition_strategy": "user_defined", "partitions": 3}
    with sender_to(nakadi) as sender:
        sender.describe("late")
        assert sender.wait(lambda: sender.descriptions) == [("late", {})]
        sender.send(event(1), topic="late")
        sender.wait_for_outage('event type "late" does not exist')
        nakadi.create_event_type("late", "business", **settings)
        assert sender.wait(lambda: sender.descriptions[1:]) == [("late", {"category": "business"} | settings)]
        sender.wait_for_outage("has changed")
    assert not nakadi.batches()


def test_another_server_is_not_taken_for_nakadi():
    with Receiver() as other, sender_to(other) as sender:
        other.rule = Reply(200, b"<html>Sign in</html>")
        sender.send(event(1))
        sender.wait_for_outage("not what Nakadi sends")
        sender.wait(lambda: sum(request.method == "POST" for request in other.requests) > 1)
        sender.describe("topic")
        assert sender.wait(lambda: sender.descriptions) == [("topic", {})] and not sender.delivered


@pytest.mark.parametrize("topic", ["../subscriptions", "a b", "1a", "a..b", "a.-b", "a.", "é", "a" * 256])
def test_an_impossible_name_makes_a_bad_event(nakadi, topic):
    with sender_to(nakadi) as sender:
        sender.describe(topic)
        sender.send(event(1), topic=topic)
        sender.wait(lambda: sender.descriptions and sender.rejected)
    assert not nakadi.requests


def test_207_resends_only_what_was_not_submitted(nakadi):
    statuses = ["submitted", "failed", "aborted"]
    nakadi.script.append(Reply(207, [item({}, status, "publishing", "private") for status in statuses]))
    with sender_to(nakadi) as sender:
        send_together(sender, map(event, range(3)))
        sender.wait_for_delivery()
    first, second = (batch.json() for batch in nakadi.batches())
    assert second == first[1:]
    assert sender.causes == ["Nakadi answered HTTP 207: it could not store every event", ""]


@pytest.mark.smoke
@pytest.mark.parametrize("strict", [True, False])
def test_order_when_batches_half_fail(nakadi, strict):
    chance = random.Random(1)
    nakadi.stores = lambda _: chance.random() > 0.05
    with sender_to(nakadi, batch_size=8 if strict else 60, strict_order=strict) as sender:
        send_together(sender, map(event, range(200)), keys=20)
        sender.wait_for_delivery()
    assert sender.causes
    for key in range(20):
        arrived = [n for n in stored(nakadi) if n % 20 == key]
        # Without strict order, it is each event's last copy that is in order.
        last_copies = [n for at, n in enumerate(arrived) if n not in arrived[at + 1 :]]
        assert (arrived if strict else last_copies) == list(range(key, 200, 20))


@pytest.mark.parametrize("step", ["validating", "partitioning", "enriching"])
def test_422_items_are_matched_by_position(nakadi, step):
    nakadi.script.append(lambda request: aborted_batch(request.json(), 1, step, "private"))
    with sender_to(nakadi) as sender:
        send_together(sender, [event(n, eid=str(uuid.UUID(int=1))) for n in range(3)])
        sender.wait_for_answers()
    [rejection] = sender.rejected
    assert (rejection.number, rejection.detail) == (2, "private")
    assert rejection.cause == f"Nakadi rejected the event while {step} it"
    assert stored(nakadi) == [0, 2] and not sender.causes


@pytest.mark.parametrize(
    ("bad", "cause", "detail"),
    [
        (event("private"), "validating", "'private' is not of type"),
        (event(0, occurred_at="2024-01-02 12:00:00+00"), "validating", "date-time"),
        (event(0, version="private"), "validating", "version"),
        (event(0, partition_compaction_key="k"), "validating", "partition_compaction_key"),
        (event(0, flow_id="é" * 500_000), "validating", "too large"),
        (event(2**63), "400", "long value"),
        (event(0).replace('"n": 0', '"n": 1e999'), "400", "1e999"),
        (event(0).replace('"n": 0', '"n": 0, "n": 0'), "400", "Duplicate key"),
        ('{"n": 0}', "400", "eid"),
        (None, "needs a body", ""),
    ],
    ids=[
        "schema",
        "time",
        "metadata",
        "compaction",
        "size",
        "int64",
        "float",
        "duplicate",
        "eid",
        "tombstone",
    ],
)
def test_only_bad_events_are_set_aside(nakadi, bad, cause, detail):
    with sender_to(nakadi) as sender:
        send_together(sender, [bad if n in (3, 9) else event(n) for n in range(12)])
        sender.wait_for_answers()
    assert sorted(rejection.number for rejection in sender.rejected) == [4, 10]
    for rejection in sender.rejected:
        assert cause in rejection.cause and "private" not in rejection.cause and detail in rejection.detail
    assert sorted(stored(nakadi)) == [n for n in range(12) if n not in (3, 9)]
    assert not sender.causes


def test_413_splits_the_batch(nakadi):
    nakadi.rule = lambda request: Reply(413) if len(request.json()) > 3 else None
    with sender_to(nakadi) as sender:
        send_together(sender, map(event, range(20)))
        sender.wait_for_delivery()
    assert sorted(stored(nakadi)) == list(range(20)) and not sender.rejected


OUTAGES = {
    **{str(status): problem(status, "private") for status in (401, 403, 404, 409, 422, 429, 500, 503)},
    "502 from a gateway": Reply(502, b"<html>private</html>"),
    "202": Reply(202),
    "207 that is not JSON": Reply(207, b"private"),
    "207 with too few items": Reply(207, [item({}, "submitted", "publishing")]),
    "422 with too few items": Reply(422, [item({}, "failed", "validating")]),
    "422 that blames nothing": Reply(422, [item({}, "aborted", "none")] * 2),
    "hang-up": HANG_UP,
    "timeout": SILENCE,
}


@pytest.mark.parametrize("name", OUTAGES)
def test_an_outage_rejects_nothing(nakadi, name):
    nakadi.script.append(OUTAGES[name])
    with sender_to(nakadi, timeout_ms=700 if name == "timeout" else None) as sender:
        send_together(sender, map(event, range(2)))
        sender.wait_for_delivery()
    assert sender.causes[0] and "private" not in sender.causes[0] and not sender.rejected
    assert nakadi.batches()[0].body == nakadi.batches()[1].body


def test_retry_after_is_honoured(nakadi):
    nakadi.script.append(Reply(429, headers={"Retry-After": "1"}))
    with sender_to(nakadi) as sender:
        sender.send(event(1))
        sender.wait_for_delivery()
    assert nakadi.requests[1].time - nakadi.requests[0].time >= 1


def test_a_token_file_is_read_again_after_a_401(nakadi, tmp_path):
    path = tmp_path / "nakadi-token-secret"
    with sender_to(nakadi, token={"file": str(path)}) as sender:
        for n, token in enumerate(["first", "second"]):
            nakadi.tokens = {token}
            path.write_text(token)
            sender.send(event(n))
            sender.wait_for_delivery()
    assert stored(nakadi) == [0, 1]
    assert len(nakadi.requests) <= 3


def oauth2(nakadi, **options):
    nakadi.clients["shop: é"] = "private +&=%"
    client = {"oauth2_client_id": "shop: é", "oauth2_client_secret": "private +&=%"}
    return {"oauth2_token_url": nakadi.token_url} | client | options


@pytest.mark.smoke
@pytest.mark.parametrize("style", ["basic", "body"])
def test_one_grant_serves_until_it_is_revoked(nakadi, style):
    options = oauth2(
        nakadi, oauth2_scope="uid nakadi.event_stream.write", oauth2_client_auth=style, gzip=True
    )
    with sender_to(nakadi, batch_size=1, **options) as sender:
        send_together(sender, map(event, range(10)))
        sender.wait_for_delivery()
        [grant] = nakadi.grants
        assert grant["scope"] == "uid nakadi.event_stream.write"
        assert ("client_secret" in grant) == (style == "body")
        nakadi.tokens.clear()
        sender.send(event(10))
        sender.wait_for_delivery()
    assert len(nakadi.grants) == 2


def test_a_token_is_renewed_before_it_expires(nakadi):
    nakadi.token_lifetime = 0
    with sender_to(nakadi, **oauth2(nakadi)) as sender:
        send_together(sender, map(event, range(3)), keys=1)
        sender.wait_for_delivery()
    assert len(nakadi.grants) == 3 and not sender.causes


def test_a_refused_grant_is_an_outage_until_the_secret_is_rotated(nakadi, tmp_path):
    path = tmp_path / "secret"
    path.write_text("private and old")
    with sender_to(nakadi, **oauth2(nakadi, oauth2_client_secret={"file": str(path)})) as sender:
        sender.send(event(1))
        assert "private" not in sender.wait_for_outage("the OAuth2 token endpoint answered HTTP 401")
        path.write_text(nakadi.clients["shop: é"])
        sender.wait_for_delivery()


@pytest.mark.parametrize("body", [b"", [], {"access_token": 7}, {"access_token": "a\r\nb: c"}])
def test_a_grant_without_a_usable_token_is_an_outage(nakadi, body):
    with Receiver() as issuer, sender_to(nakadi, **oauth2(nakadi, oauth2_token_url=issuer.url)) as sender:
        issuer.rule = Reply(200, body)
        sender.send(event(1))
        sender.wait_for_outage("no usable access_token")
    assert not nakadi.requests


@pytest.mark.parametrize("path", ["/event-types/a/events", "/?a=b", "/{topic}"])
def test_the_url_must_be_the_base(path):
    assert "base URL" in check("nakadi", {"url": "http://127.0.0.1" + path})["error"]["message"]
