"""The protobuf format, read with Python's protobuf library."""

import base64
import io
import json
import struct
from pathlib import Path

import psycopg
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto

from harness import machine
from harness.sender import Sender
from harness.streams import call, emit_numbers, refusal
from harness.waiting import wait_until
from harness.web import Reply

ORDER = """
syntax = "proto3";
package shop.v1;
import "google/protobuf/any.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
message First { int32 n = 1; }
message Order {
  enum State { NEW = 0; PAID = 1; }
  message Line { string sku = 1; }
  int64 n = 1;
  State state = 2;
  repeated Line lines = 3;
  google.protobuf.Timestamp paid_at = 4;
  map<string, string> notes = 5;
  Order parent = 6;
  map<string, int32> counts = 7;
  google.protobuf.Any extra = 8;
  message Late { message Inner {} }
}
message Numbers {
  sint64 n = 1;
  repeated fixed64 list = 2;
  map<string, int64> by_name = 3;
  google.protobuf.Int64Value wrapped = 4;
  google.protobuf.Any any = 5;
  int32 small = 6;
  double real = 7;
  string text = 8;
}
"""


class Schema:
    def __init__(self, source, folder):
        target = folder / "set"
        machine.run("protoc", "--include_imports", "-I", source.parent, "-o", target, source.name)
        self.bytes = target.read_bytes()
        self.pool = descriptor_pool.DescriptorPool()
        for file in self.files().file:
            self.pool.Add(file)

    def files(self):
        return descriptor_pb2.FileDescriptorSet.FromString(self.bytes)

    def __getitem__(self, name):
        return message_factory.GetMessageClass(self.pool.FindMessageTypeByName(name))

    def options(self, message="shop.v1.Order", **more):
        return {"descriptor_set": base64.encodebytes(self.bytes).decode(), "message": message, **more}


@pytest.fixture(scope="module")
def event_class(tmp_path_factory):
    shared = Path(machine.run(machine.program("pg_config"), "--sharedir").strip())
    return Schema(shared / "extension/pg_outbox.proto", tmp_path_factory.mktemp("event"))["outbox.v1.Event"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "order.proto").write_text(ORDER)
    return Schema(folder / "order.proto", folder)


def start(db, receiver, **settings):
    call(db, "create_event_type", "e")
    call(db, "create_sink", "hook", "http", {"url": receiver.url + "/{topic}", "batch": True})
    call(db, "create_stream", "s", "hook", "{*}", format="protobuf", **settings)


def test_the_server_does_not_load_libprotobuf(db):
    call(db, "create_event_type", "e")
    libraries = db.value("SELECT pg_read_file('/proc/self/maps')")
    assert ("pg_outbox.so" in libraries, "libprotobuf" in libraries) == (True, False)


@pytest.mark.smoke
def test_the_plugin_writes_delimited_events(db, event_class, tmp_path):
    db.execute("CREATE TABLE raw (id text, payload bytea, at timestamptz)")
    call(db, "register_table", "raw", "raw", time_column="at")
    call(db, "create_event_type", "e")
    db.execute("SELECT pg_create_logical_replication_slot(%s, 'pg_outbox')", [db.name])
    payload = '{"exact": 1.10000000000000000001, "long": "' + "é" * 200 + '"}'
    query = 'SELECT outbox.emit(\'e\', %s::json, key => \'\'::text, headers => \'{"a": "ü", "b": ""}\')::text'
    event_id = db.value(query, [payload])
    db.execute(r"INSERT INTO raw VALUES ('1', '\x000aff', '1969-12-31 23:59:58.25Z'), ('2', NULL, 'epoch')")

    changes = "SELECT data FROM pg_logical_slot_peek_{}changes(%s, NULL, NULL, 'format', 'protobuf'{})"
    rows = db.column(changes.format("binary_", ""), [db.name])
    first, raw, null = (proto.parse_length_prefixed(event_class, io.BytesIO(row)) for row in rows)
    assert (first.id, first.type, first.op, first.json) == (event_id, "e", "create", payload)
    assert (first.HasField("key"), dict(first.headers)) == (True, {"a": "ü", "b": ""})
    source = first.source
    assert (source.database, source.schema, source.table) == (db.name, "public", "e_outbox")
    assert source.transaction_id == db.value("SELECT xmin::text::bigint FROM e_outbox")
    assert first.sequence == f"{source.lsn:016X}-0000000001"
    assert (raw.binary, raw.time.seconds, raw.time.nanos) == (b"\0\n\xff", -2, 250_000_000)
    assert (null.WhichOneof("payload"), null.HasField("key"), null.HasField("time")) == (None, False, True)

    with pytest.raises(psycopg.errors.FeatureNotSupported, match="binary output"):
        db.execute(changes.format("", ""), [db.name])
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="message of your own"):
        db.execute(changes.format("binary_", ", 'message', 'x'"), [db.name])

    end = db.value("SELECT pg_current_wal_lsn()")
    options = ["--slot", db.name, "--start", "--no-loop", "--endpos", end, "-o", "format=protobuf"]
    machine.run(machine.program("pg_recvlogical"), "-d", db.dsn, *options, "-f", tmp_path / "events")
    assert (tmp_path / "events").read_bytes() == b"".join(row + b"\n" for row in rows)


def test_events_reach_http_and_kafka(db, receiver, kafka, event_class):
    start(db, receiver)
    topic = kafka.create_topic()
    call(db, "create_sink", "bus", "kafka", {"bootstrap.servers": kafka.bootstrap})
    call(db, "create_stream", "k", "bus", "{*}", format="protobuf", topic=topic, options={"schema_id": 258})
    emit_numbers(db, "e", 1, 3)
    db.wait_for_delivery("s")
    assert {r.headers["Content-Type"] for r in receiver.accepted} == {"application/x-protobuf"}
    expected = [{"n": n} for n in (1, 2, 3)]
    assert [json.loads(event_class.FromString(r.body).json) for r in receiver.accepted] == expected

    records = kafka.consume(topic, 3)
    assert {(r.key, r.value[:6], r.headers["type"]) for r in records} == {(b"0", b"\0\0\0\1\2\0", b"e")}
    assert [json.loads(event_class.FromString(r.value[6:]).json) for r in records] == expected


@pytest.mark.parametrize(
    ("message", "path"), [("First", b"\0"), ("Order", b"\2\2"), ("Order.Line", b"\4\2\0")], ids=str
)
def test_confluent_framing_names_the_message(receiver, shop, message, path):
    options = shop.options(f"shop.v1.{message}", schema_id=2**31 - 1, ignore_unknown_fields=True)
    with Sender("http", {"url": receiver.url}, body_options=options) as sender:
        sender.send('{"unknown": [1]}')
        sender.wait_for_delivery()
    assert receiver.accepted[0].body == struct.pack(">bi", 0, 2**31 - 1) + path


@pytest.mark.smoke
def test_payloads_are_converted_or_rejected_without_being_quoted(receiver, shop):
    misfits = [
        '{"private": 1}',
        '{"n": "private"}',
        '{"n": 1.5}',
        f'{{"n": {2**63}}}',
        '{"state": "private"}',
    ]
    misfits += ['{"paid_at": "private"}', '{"lines": 1}', '{"notes": [1]}', '{"n": [1, 2]}', '{"n": {}}']
    misfits += ["null", "[]", "[{}]", "7", '"private"', '{"parent":' * 999 + "{}" + "}" * 999]
    misfits += ['{"notes": {"a": {}, "b": "c"}}', '{"parent": {"counts": {"a": {}}, "n": 1}}']
    misfits += ['{"extra": {"@type": "type.googleapis.com/shop.v1.Order", "notes": {"a": {}}}}']
    order = {"n": 2**63 - 1, "state": "PAID", "lines": [{"sku": "é"}], "notes": {"a": "b"}, "parent": None}
    with Sender("http", {"url": receiver.url}, body_options=shop.options()) as sender:
        sender.write(sender.message(misfit, key="k") for misfit in misfits)
        sender.send("{}", key="k", content_type="application/octet-stream")
        sender.send(json.dumps(order | {"paidAt": "2024-01-02T13:00:00.5+01:00"}), key="k")
        sender.wait_for_answers()
        assert [misfits[n - 1] for n in sender.delivered if n <= len(misfits)] == []
        assert {r.cause for r in sender.rejected} == {
            'the payload does not fit Protobuf message "shop.v1.Order"'
        }
        assert ("private" in sender.rejected[0].detail, sender.stderr) == (True, "")
    [request] = receiver.accepted
    paid_at = {"seconds": 1704196800, "nanos": 500_000_000}
    assert shop["shop.v1.Order"].FromString(request.body) == shop["shop.v1.Order"](**order, paid_at=paid_at)


@pytest.mark.parametrize("number", ["9007199254740993.0", "9.007199254740993e15", '"90071992547409930E-1"'])
def test_an_integer_keeps_every_digit(receiver, shop, number):
    packed = '{"n": N, "@type": "type.googleapis.com/shop.v1.Numbers"}'
    payload = f' {{"n": N, "list": [1e19, N], "byName": {{"a": N}}, "wrapped": N, "any": {packed}, '
    payload = payload.replace("N,", number + ",").replace("N]", number + "]").replace("N}", number + "}")
    with Sender("http", {"url": receiver.url}, body_options=shop.options("shop.v1.Numbers")) as sender:
        sender.send(payload + '"small": -0.0e5, "real": 0.10000000000000000001, "text": "1.0e3"}')
        sender.wait_for_answers()
        assert sender.rejected == []
    numbers = shop["shop.v1.Numbers"]
    got = numbers.FromString(receiver.accepted[0].body)
    values = [got.n, got.list[1], got.by_name["a"], got.wrapped.value, numbers.FromString(got.any.value).n]
    assert values == [2**53 + 1] * 5
    assert (got.list[0], got.small, got.real, got.text) == (10**19, 0, 0.1, "1.0e3")


def test_a_number_that_only_rounds_to_an_integer_is_rejected(receiver, shop):
    numbers = [
        "9007199254740992.5",
        "1.00000000000000000001",
        "-9223372036854775809",
        "1e-400",
        "1e9999999999",
    ]
    with Sender("http", {"url": receiver.url}, body_options=shop.options("shop.v1.Numbers")) as sender:
        sender.write(sender.message(f'{{"n": {number}}}') for number in numbers)
        sender.wait_for_answers()
        assert sender.delivered == []


def test_a_message_needs_a_field_for_each_column(db, receiver, shop):
    start(db, receiver, options=shop.options())
    db.execute(
        'CREATE TABLE t (n int PRIMARY KEY, "paidAt" timestamptz); CREATE TABLE u (n int, colour text)'
    )
    call(db, "register_cdc", "t", "t")
    for statement in ["ALTER TABLE t ADD colour text", "SELECT outbox.capture('u', 'u')"]:
        assert 'has no field for column "colour"' in refusal(db, statement)
    call(db, "alter_stream", "s", options={"ignore_unknown_fields": True})
    db.execute("ALTER TABLE t ADD colour text")
    assert '"colour"' in refusal(db, "SELECT outbox.alter_stream('s', reset => '{ignore_unknown_fields}')")


def test_a_required_field_is_no_reason_to_refuse_the_others(db, receiver, tmp_path):
    source = tmp_path / "row.proto"
    source.write_text('syntax = "proto2"; message Row { required int32 n = 1; optional string note = 2; }')
    schema = Schema(source, tmp_path)
    db.execute("CREATE TABLE t (n int PRIMARY KEY, note text); INSERT INTO t VALUES (1, 'a')")
    call(db, "register_cdc", "t", "t")
    start(db, receiver, options=schema.options("Row"))
    db.wait_for_delivery("s")
    assert schema["Row"].FromString(receiver.accepted[0].body) == schema["Row"](n=1, note="a")


def test_a_held_misfit_lets_earlier_events_through_and_no_later_one(receiver, shop):
    receiver.script.append(Reply(503))
    with Sender("http", {"url": receiver.url}, body_options=shop.options()) as sender:
        sender.write(sender.message(body, hold=True) for body in ("{}", "1", "{}", "2"))
        sender.wait(lambda: sender.delivered)
        sender.wait_for_heartbeats(1)
        assert (sender.delivered, [r.number for r in sender.rejected]) == ([1], [2])


def test_a_misfit_blocks_until_it_is_skipped_or_fits(db, receiver, shop):
    start(db, receiver, options=shop.options())
    payloads = [{"n": 1}, {"n": "private"}, {"n": 3, "private": 1}, {"n": 4}]
    ids = [str(call(db, "emit", "e", payload, key="k")) for payload in payloads]
    status = db.wait_for_state("s", "blocked")
    assert (status["blocked_event_id"], "private" in status["last_error"]) == (ids[1], False)
    call(db, "skip_event", "s", ids[1])
    wait_until(lambda: db.status("s")["blocked_event_id"] == ids[2])
    call(db, "alter_stream", "s", options={"ignore_unknown_fields": True})
    db.wait_for_delivery("s")
    call(db, "redrive", "s", ids[1], {"n": 2})
    db.wait_for_delivery("s")
    assert [shop["shop.v1.Order"].FromString(r.body).n for r in receiver.accepted] == [1, 3, 4, 2]


def test_a_dead_letter_is_forwarded_as_json_and_redriven_converted(db, receiver, shop):
    as_bytea = {"descriptor_set": "\\x" + shop.bytes.hex(), "dead_letter_topic": "dead"}
    start(db, receiver, on_error="dead_letter", options=shop.options("shop.v1.First") | as_bytea)
    call(db, "emit", "e", {"n": 1, "state": "PAID"})
    db.wait_for_delivery("s")
    call(db, "redrive", "s")
    db.wait_for_delivery("s")
    [(error, detail, attempts)] = db.rows("SELECT error, detail, attempts FROM outbox.dead_letters")
    assert ("state" in error, "state" in detail, attempts) == (False, True, 2)

    call(db, "alter_stream", "s", options={"message": "shop.v1.Order"})
    call(db, "redrive", "s")
    db.wait_for_delivery("s")
    forwarded, redriven = receiver.accepted
    assert (forwarded.path, forwarded.json()) == ("/dead", [{"n": 1, "state": "PAID"}])
    assert (redriven.path, shop["shop.v1.Order"].FromString(redriven.body).state) == ("/e", 1)
    assert db.value("SELECT count(*) FROM outbox.dead_letters") == 0


def test_bad_settings_are_refused_when_the_stream_is_created(db, receiver, shop, folder):
    def changed(change):
        files = shop.files()
        change(files.file)
        return shop.options() | {"descriptor_set": base64.b64encode(files.SerializeToString()).decode()}

    # Google's own files may be left out.
    start(db, receiver, options=changed(lambda files: files.pop(0)))
    refusals = [
        ({"message": "shop.v1.Order"}, "is required with"),
        ({"descriptor_set": "AA=="}, 'needs option "message"'),
        ({"schema_id": 0}, "invalid schema_id"),
        (shop.options("shop.v1.Order.Late", schema_id=1), "declared after a map field"),
        (shop.options("shop.v1.Order.Late.Inner", schema_id=1), "declared after a map field"),
        (shop.options("Order"), 'Did you mean "shop.v1.Order"'),
        (shop.options(ignore_unknown_fields=2), "Use true or false"),
        (shop.options() | {"descriptor_set": "syntax = proto3;"}, "not a FileDescriptorSet"),
        (shop.options() | {"descriptor_set": "\\x0aff"}, "not a FileDescriptorSet"),
        (changed(lambda files: files[-1].dependency.append("missing\0.proto")), "missing .proto"),
        (changed(lambda files: files[-1].dependency.append("order.proto")), "recursively imports"),
        (changed(lambda files: files[-1].message_type.add(name="First")), "repeated name"),
        (changed(lambda files: files[-1].message_type[0].nested_type.add(name="x" * 300)), "full name"),
        (changed(lambda files: [files.add(name=str(n)) for n in range(200)]), "more than 200 files"),
        (changed(lambda files: files.add(name="x" * 2**21)), "larger than 2 MB"),
    ]
    for options, complaint in refusals:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=complaint):
            call(db, "create_stream", "bad", "hook", "{*}", format="protobuf", options=options)

    call(db, "create_sink", "lines", "file", {"path": str(folder / "lines")})
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="cannot carry"):
        call(db, "alter_stream", "s", sink="lines")
