"""From SQL to the nakadi, sqs and http sinks, through the relay."""

import json
import uuid

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from standardwebhooks import Webhook

from harness.nakadi import Nakadi, problem
from harness.sqs import Sqs
from harness.streams import call
from harness.web import Receiver

TYPE = "order.changed"
SCHEMA = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def nakadi():
    with Nakadi() as server:
        yield server


def start(db, kind, sink_options, *, on_error="retry", **options):
    db.execute("SELECT outbox.create_event_type(%s)", [TYPE])
    db.execute("SELECT outbox.create_sink('sink', %s, %s::jsonb)", [kind, json.dumps(sink_options)])
    db.execute(
        "SELECT outbox.create_stream('s', 'sink', '{order.*}', on_error => %s, options => %s::jsonb)",
        [on_error, json.dumps(options)],
    )


def emit(db, payload, key="k", headers=None):
    query = "SELECT outbox.emit(%s, %s::jsonb, key => %s::text, headers => %s::jsonb)::text"
    return db.value(query, [TYPE, json.dumps(payload), key, headers and json.dumps(headers)])


@pytest.mark.smoke
@pytest.mark.parametrize("category", ["data", "business", "undefined"])
def test_nakadi_tells_the_category(db, nakadi, category):
    nakadi.create_event_type(TYPE, category, schema=SCHEMA, compatibility_mode="compatible")
    start(db, "nakadi", {"url": nakadi.url})
    event_id = emit(db, {"n": 1})
    db.wait_for_delivery("s")
    [event] = nakadi.events(TYPE)
    assert event.pop("metadata", {}).get("eid") == (None if category == "undefined" else event_id)
    assert event == (
        {"data": {"n": 1}, "data_op": "C", "data_type": TYPE} if category == "data" else {"n": 1}
    )


def test_nakadi_tells_compaction_and_partitions(db, nakadi):
    start(db, "nakadi", {"url": nakadi.url}, on_error="dead_letter")
    for n in range(40):
        emit(db, {"n": n}, key=str(n % 10))
    emit(db, {"n": 40}, key=None)
    db.wait_for_state("s", "retrying")
    assert "does not exist" in db.status("s")["last_error"]

    nakadi.create_event_type(TYPE, cleanup_policy="compact", partition_strategy="user_defined", partitions=3)
    db.wait_for_delivery("s")
    metadata = [event["metadata"] for event in nakadi.events(TYPE)]
    placed = {(each["partition_compaction_key"], each["partition"]) for each in metadata}
    assert len(metadata) == 40 and len(placed) == 10 and len({partition for _, partition in placed}) == 3
    assert db.value("SELECT count(*) FROM outbox.dead_letters") == 1


def test_a_schema_rejection_is_dead_lettered_and_an_outage_is_not(db, nakadi):
    nakadi.create_event_type(TYPE, schema=SCHEMA)
    nakadi.script += [problem(503, "maintenance"), problem(403, "blocked")]
    start(db, "nakadi", {"url": nakadi.url}, on_error="dead_letter")
    ids = [emit(db, {"n": n}) for n in (1, "private", 3)]
    db.wait_for_delivery("s")
    assert [event["data"]["n"] for event in nakadi.events(TYPE)] == [1, 3]
    [letter] = map(str, db.dicts("SELECT * FROM outbox.dead_letters"))
    assert ids[1] in letter and "is not of type" in letter
    assert "private" not in str(db.status("s"))


def test_a_blocked_stream_goes_on_once_the_schema_allows_it(db, nakadi):
    event_type = nakadi.create_event_type(TYPE, schema=SCHEMA)
    start(db, "nakadi", {"url": nakadi.url})
    event_id = emit(db, {"n": "private"})
    db.wait_for_state("s", "blocked")
    assert db.status("s")["blocked_event_id"] == event_id and "private" not in str(db.status("s"))
    event_type.schema = {}
    db.wait_for_delivery("s")
    assert len(event_type.events) == 1


def test_nakadi_gets_a_uuid_for_any_id(db, nakadi):
    nakadi.create_event_type(TYPE)
    db.execute("CREATE TABLE legacy (id bigint PRIMARY KEY, payload jsonb)")
    db.execute("SELECT outbox.register_table('legacy', %s)", [TYPE])
    db.execute(
        "SELECT outbox.create_sink('sink', 'nakadi', jsonb_build_object('url', %s::text))", [nakadi.url]
    )
    db.execute("SELECT outbox.create_stream('s', 'sink', '{order.*}')")
    db.execute("INSERT INTO legacy VALUES (17, '{}')")
    db.wait_for_delivery("s")
    [event] = nakadi.events(TYPE)
    assert event["metadata"]["eid"] == str(uuid.uuid5(uuid.NAMESPACE_URL, "pg_outbox:/public/legacy/17"))


@pytest.mark.smoke
@pytest.mark.parametrize("mode", ["structured", "binary"])
def test_the_sdks_read_a_webhook(db, mode):
    secret = "whsec_" + "a2V5" * 8
    with Receiver() as receiver:
        start(db, "http", {"url": receiver.url + "/{topic}", "signing_secret": secret}, mode=mode)
        event_id = emit(db, {"n": "é"}, key='é "5%"', headers={"traceparent": TRACE, "ce-id": "forged"})
        db.wait_for_delivery("s")
    [request] = receiver.requests
    assert request.path == f"/{TYPE}" and request.headers["webhook-id"] == event_id
    Webhook(secret).verify(request.body, dict(request.headers))
    event = from_http_event(HTTPMessage(dict(request.headers), request.body))
    assert (event.get_id(), event.get_type(), event.get_data()) == (event_id, TYPE, {"n": "é"})
    assert (event.get_extension("partitionkey"), event.get_extension("traceparent")) == ('é "5%"', TRACE)


def test_a_webhook_batch_is_an_array_of_cloudevents(db):
    with Receiver() as receiver:
        start(db, "http", {"url": receiver.url, "batch": True}, batch_size=10)
        db.execute("SELECT outbox.emit(%s, to_jsonb(n), key => 1) FROM generate_series(1, 50) n", [TYPE])
        db.wait_for_delivery("s")
    batches = [request.json() for request in receiver.requests]
    assert [event["data"] for batch in batches for event in batch] == list(range(1, 51))
    assert 1 < max(map(len, batches)) <= 10


def test_a_fifo_queue_gets_each_event_in_order(db):
    with Sqs() as sqs:
        queue = sqs.create_queue(fifo=True)
        start(db, "sqs", sqs.options(queue))
        ids = [emit(db, 1) for _ in range(3)]
        db.wait_for_delivery("s")
        messages = sqs.drain(queue)
    structured = {"content-type": "application/cloudevents+json"}
    assert [from_http_event(HTTPMessage(structured, m["Body"].encode())).get_id() for m in messages] == ids
    assert [m["Attributes"]["MessageDeduplicationId"].split(":")[0] for m in messages] == ids


def test_a_batch_of_payloads_never_hides_a_delete(db, receiver):
    db.execute("CREATE TABLE rows (id int PRIMARY KEY); SELECT outbox.capture('rows', 'row')")
    db.execute("INSERT INTO rows VALUES (1); DELETE FROM rows; INSERT INTO rows VALUES (1)")
    call(db, "create_sink", "batches", "http", {"url": receiver.url, "batch": True})
    call(db, "create_stream", "batches", "batches", ["row"], format="payload")
    db.wait_for_delivery("batches")
    sent = [(request.headers["op"], json.loads(request.body)) for request in receiver.accepted]
    assert sent == [(None, [{"id": 1}]), ("delete", [{"id": 1}]), (None, [{"id": 1}])]


def rows_after(events):
    """The ids that a consumer ends with, by the manual's rule. An event is (headers, id)."""
    rows, truncates = {}, []

    def removes(truncate, row):
        in_scope = "emptied" not in truncate or row["storedin"] in json.loads(truncate["emptied"])
        return in_scope and row["sequence"] < truncate["sequence"]

    for headers, id in events:
        if headers.get("op") == "truncate":
            truncates.append(headers)
            rows = {id: row for id, row in rows.items() if not removes(headers, row)}
        elif not any(removes(truncate, headers) for truncate in truncates):
            rows[id] = headers
    return sorted(rows)


def test_a_consumer_of_nakadi_or_sqs_can_place_a_truncate(db):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF t DEFAULT;
        SELECT outbox.register_cdc('t', 't')""")
    with Nakadi() as nakadi, Sqs() as sqs:
        nakadi.create_event_type("t", partitions=3, cleanup_policy="compact")
        queue = sqs.create_queue(fifo=True)
        call(db, "create_sink", "nakadi", "nakadi", {"url": nakadi.url})
        call(db, "create_sink", "sqs", "sqs", sqs.options(queue))
        call(db, "create_stream", "nakadi", "nakadi", ["t"])
        call(db, "create_stream", "sqs", "sqs", ["t"], format="payload")
        db.wait_for_delivery("nakadi")
        db.wait_for_delivery("sqs")
        db.execute("""INSERT INTO t VALUES (1), (11); TRUNCATE t;
                      INSERT INTO t VALUES (2), (12); TRUNCATE low; INSERT INTO t VALUES (3)""")
        db.wait_for_delivery("nakadi")
        db.wait_for_delivery("sqs")
        assert db.column("SELECT problem FROM outbox.diagnose() WHERE problem ~ '^stream'") == []
        from_nakadi = [(e["metadata"]["span_ctx"], e["data"].get("id")) for e in nakadi.events("t")]
        from_sqs = [
            (
                {name: value["StringValue"] for name, value in message["MessageAttributes"].items()},
                json.loads(message["Body"]).get("id"),
            )
            for message in sqs.drain(queue)
        ]
    for events in (from_nakadi, from_sqs):
        assert len(events) == 7
        assert rows_after(events) == rows_after(reversed(events)) == [3, 12]
