"""The payload format's options beside Debezium's real outbox router, byte for byte."""

import uuid

import pytest

from harness.comparison import CLOCKS, assert_same, both_sides, create_topics, without_run_id
from harness.debezium import PROMPT, STRING_CONVERTER, WITHOUT_SCHEMAS, Connect, Connector, outbox_router
from harness.streams import call

thorough = pytest.mark.thorough

KEYS = ["1", "42", 'quo"te\\', "ünï😀", "\x1f\t", ""]
DOCUMENTS = [
    None,
    # Where objects in an array differ in more than their last members, Debezium's order of members is random.
    '{"id": 1, "total": 19.90, "lines": [{"n": 2, "note": "😀\\u001f\\"\\\\/é"}, {"n": 1}]}',
    '{"gone": null, "none": [], "nested": {"gone": null, "big": 12345678901, "ok": true}}',
    '{"small": 0.00001, "large": 12345678.5, "plain": 100.0, "zero": 0.0, "negative": -1.50}',
    '{"holes": [null, 1], "rows": [[1], []], "deep": [[{"a": {"b": 1}}]], "or": [{"a": null}, {"a": "x"}]}',
    '{"alike": [{"a": 1}, null, {"a": 2}], "lists": [{"a": []}, {"a": ["x"]}, {}]}',
    # Debezium cannot expand these, or only if it keeps nulls and empty arrays.
    '{"unlike": [{"a": 1}, null, {}]}',
    '{"rows": [[], [1]]}',
    '{"rows": [[], ["x"]]}',
    '{"mixed": [1, 2.5]}',
    '{"widths": [1, 12345678901]}',
    '{"nulls": [null]}',
    '{"hollow": [[]]}',
    '{"clash": [{"a": []}, {"a": 1}]}',
    '{"clash": [{"a": "x"}, {"a": 1}]}',
    '{"huge": 123456789012345678901234567890}',
    *("{}", "[1, 2]", "[]", '"text"', "7", "null"),
]
AS_WRITTEN = [' {"a":1}', '{ "b" : 1e3,\n "a": -0, "b": 2E-2, "\\u0041\\/": "\\u00e9\\ud83d\\ude00" } ']
TEXTS = ["", " \n", "not JSON", '{"cut": ']
BYTES = [None, b"", b"\x00\xff{}", b" "]
PAYLOADS = {
    "jsonb": DOCUMENTS,
    "json": DOCUMENTS + AS_WRITTEN,
    "text": DOCUMENTS + AS_WRITTEN + TEXTS,
    "bytea": BYTES,
}

# Of the nullable columns, with a value for every other row.
EXTRAS = {
    "part": ("int", "5"),
    "at": ("timestamp", "'2024-02-29 12:00:00.123999'"),
    "at3": ("timestamp(3)", "'2024-02-29 12:00:00.123'"),
    "zoned": ("timestamptz", "'2024-02-29 12:00:00.5+02'"),
    "day": ("date", "'2024-02-29'"),
    "flag": ("boolean", "true"),
    "price": ("numeric(8,2)", "19.90"),
    "ratio": ("float8", "1e10"),
    "meta": ("jsonb", """'{"a": [1, "😀"]}'"""),
    "raw": ("bytea", "'\\x00ff'"),
    "ref": ("uuid", "gen_random_uuid()"),
    "tags": ("text[]", """'{a,"b c",NULL}'"""),
}

EXPAND = {"table.expand.json.payload": True}
KEEP = {
    "table.json.payload.null.behavior": "optional_bytes",
    "table.json.payload.empty.array.behavior": "optional_string",
}
TOMBSTONES = {"route.tombstone.on.empty.payload": True}
TIMESTAMP = "table.field.event.timestamp"

# Our options, and the properties that they stand for.
CONVERTERS = {
    "json": ({}, WITHOUT_SCHEMAS),
    "schemas": ({"schema": True}, {}),
    "bare keys": ({"key_converter": "string"}, {**WITHOUT_SCHEMAS, "key.converter": STRING_CONVERTER}),
    "string": (
        {"key_converter": "string", "value_converter": "string"},
        {"key.converter": STRING_CONVERTER, "value.converter": STRING_CONVERTER},
    ),
    "binary": (
        {"value_converter": "binary"},
        {
            **WITHOUT_SCHEMAS,
            "value.converter": "io.debezium.converters.BinaryDataConverter",
            "value.converter.delegate.converter.type": WITHOUT_SCHEMAS["value.converter"],
            "value.converter.delegate.converter.type.schemas.enable": False,
        },
    ),
}


def placed(*placements):
    return {"table.fields.additional.placement": ",".join(placements)}


def every_extra(target):
    return [f"{name}:{target}" for name in EXTRAS]


class Outbox:
    """Debezium's default table with some more columns, and both relays on it."""

    def __init__(self, db, kafka, make_connector, payload, converters, router, key="varchar(255) NOT NULL"):
        self.db, self.payload_type = db, payload
        self.kinds = [f"Order{uuid.uuid4().hex[:8]}", f"customer-{uuid.uuid4().hex[:8]}"]
        self.keys = KEYS if key.startswith("varchar") else [1, -7, None]
        replacement = router.get("route.topic.replacement", "outbox.event.${routedByValue}")
        self.topics = [replacement.replace("${routedByValue}", kind) for kind in self.kinds]
        extras = ", ".join(f"{name} {kind}" for name, (kind, _) in EXTRAS.items())
        db.execute(f"""
            CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL,
                                      aggregateid {key}, type varchar(255) NOT NULL, payload {payload},
                                      {extras});
            SELECT outbox.register_table('outboxevent')""")
        self.written = 0

        options, properties = CONVERTERS[converters]
        shared = {"topic.prefix": "shop"}
        only = {"table.include.list": "public.outboxevent"}
        self.connector = make_connector(shared | only | outbox_router(router) | properties)
        self.options = {"compat": "debezium"} | shared | router | options
        create_topics(self.connector, *self.topics)
        call(db, "create_sink", "bus", "kafka", {"bootstrap.servers": kafka.bootstrap})

    def start(self):
        call(self.db, "create_stream", "s", "bus", "{*}", options=self.options)
        self.connector.start()
        self.db.wait_for_delivery("s")

    def write(self, payloads):
        for payload in payloads:
            n = self.written = self.written + 1
            extras = ", ".join(value if n % 2 else "NULL" for _, value in EXTRAS.values())
            self.db.execute(
                f"INSERT INTO outboxevent VALUES (gen_random_uuid(), %s, %s, 'Created',"
                f" %s::{self.payload_type}, {extras})",
                [self.kinds[n % 3 == 0], self.keys[n % len(self.keys)], payload],
            )


@pytest.fixture
def make_outbox(db, kafka, make_connector):
    return lambda *args, **kwargs: Outbox(db, kafka, make_connector, *args, **kwargs)


def only_the_given_timestamps(record):
    if record.timestamp > 1_750_000_000_000:
        record.timestamp = None


def case(name, *arguments, marks=thorough):
    return pytest.param(*arguments, id=name, marks=marks)


@pytest.mark.parametrize(
    ("payload", "converters", "router"),
    [
        case("defaults", "jsonb", "json", {}, marks=()),
        case(
            "everything",
            "text",
            "schemas",
            EXPAND
            | TOMBSTONES
            | {TIMESTAMP: "at"}
            | placed("type:header:eventType", *every_extra("header"), "part:partition"),
            marks=(),
        ),
        case("binary", "bytea", "binary", placed("type:header"), marks=()),
        case("defaults-json", "json", "json", {}),
        case("defaults-text", "text", "json", {}),
        case("defaults-bytea", "bytea", "json", {}),
        case("schemas", "jsonb", "schemas", {}),
        case("schemas-bytea", "bytea", "schemas", TOMBSTONES),
        case("string", "jsonb", "string", {}),
        case("string-text", "text", "string", TOMBSTONES),
        case("expanded", "jsonb", "bare keys", EXPAND),
        case("expanded-kept", "json", "schemas", EXPAND | KEEP),
        case("envelope", "jsonb", "json", placed("type:envelope:eventType", *every_extra("envelope"))),
        case("envelope-expanded", "jsonb", "json", EXPAND | TOMBSTONES | placed("type:envelope")),
        case("envelope-bytea", "bytea", "json", placed("type:envelope")),
        case("missing", "jsonb", "json", placed("no:header") | {"table.field.additional.missing": "ignore"}),
        case("milliseconds", "jsonb", "json", {TIMESTAMP: "at3"}),
        case("replacement", "jsonb", "json", {"route.topic.replacement": "${routedByValue}.events"}),
        case("other-key", "jsonb", "schemas", {"table.field.event.key": "ref"}),
    ],
)
def test_the_same_records(db, make_outbox, payload, converters, router):
    outbox = make_outbox(payload, converters, router)
    payloads = PAYLOADS[payload]
    outbox.write(payloads[:2])
    outbox.start()
    outbox.write(payloads)
    db.execute("UPDATE outboxevent SET type = 'Changed'")
    with db.connection.transaction():
        outbox.write(payloads[1:2])
        db.execute("DELETE FROM outboxevent")
    masks = [without_run_id, only_the_given_timestamps]
    assert assert_same(outbox.connector, "s", outbox.topics, masks) == outbox.written


@thorough
@pytest.mark.parametrize("converters", ["json", "schemas", "string"])
def test_keys_keep_their_type(make_outbox, converters):
    # A record without a key goes to any partition.
    outbox = make_outbox(
        "jsonb", converters, placed("fixed:partition") if converters == "string" else {}, "bigint"
    )
    outbox.db.execute("ALTER TABLE outboxevent ADD fixed int NOT NULL DEFAULT 3")
    outbox.start()
    outbox.write(DOCUMENTS[:6])
    assert assert_same(outbox.connector, "s", outbox.topics) == 6


@thorough
def test_the_schema_of_an_envelope(make_outbox):
    router = placed(*every_extra("envelope")) | {"table.field.event.schema.version": "version"}
    outbox = make_outbox("jsonb", "schemas", router)
    outbox.db.execute("ALTER TABLE outboxevent ADD version int NOT NULL DEFAULT 3")
    # Debezium names every envelope after the first routing value that it saw.
    outbox.kinds[1] = outbox.kinds[0]
    outbox.start()
    outbox.write(DOCUMENTS[:4])
    assert assert_same(outbox.connector, "s", outbox.topics[:1]) == 4


@thorough
def test_expansion_keeps_what_debezium_loses(db, make_outbox):
    outbox = make_outbox("jsonb", "json", EXPAND)
    outbox.start()
    outbox.write(['{"n": 0.12345678901234567890123, "rows": [[{"a": 1}], [{"b": 2}]]}'])
    outbox.connector.wait_for_delivery()
    db.wait_for_delivery("s")
    (ours,), (theirs,) = both_sides(outbox.connector, outbox.topics[0])
    assert ours.value == b'{"n":0.12345678901234567890123,"rows":[[{"a":1,"b":null}],[{"a":null,"b":2}]]}'
    assert theirs.value == b'{"n":0.12345678901234568,"rows":[[{"a":1}],[{"a":null}]]}'


@thorough
def test_trace_context(db, kafka):
    def without_span_id(record):
        if parent := record.headers.get("traceparent"):
            version, trace, _, flags = parent.split(b"-")
            record.headers["traceparent"] = b"-".join([version, trace, flags])

    with Connect(kafka, tracing=True) as connect:
        outbox = Outbox(db, kafka, lambda given: Connector(connect, db, PROMPT | given), "jsonb", "json", {})
        db.execute("ALTER TABLE outboxevent ADD tracingspancontext text")
        outbox.start()
        outbox.write(DOCUMENTS[:3])
        db.execute(r"""
            INSERT INTO outboxevent (id, aggregatetype, aggregateid, type, tracingspancontext)
            SELECT gen_random_uuid(), aggregatetype, aggregateid, type,
                   E'#Thu Feb 29\ntraceparent=00-' || md5(id::text)
                       || E'-b7ad6b7169203331-01\ntracestate=a\\=b\n'
            FROM outboxevent""")
        assert assert_same(outbox.connector, "s", outbox.topics, [*CLOCKS, without_span_id]) == 6
        assert sum("traceparent" in record.headers for record in kafka.read_all(outbox.topics[0])) == 2
