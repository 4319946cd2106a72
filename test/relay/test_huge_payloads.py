"""What reads a payload takes a small multiple of its size, and a filter answers as the server does."""

import json
from pathlib import Path

import psycopg
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from harness.changes import Slot
from harness.streams import FileStream, call

MB = 1024 * 1024
# Four million numbers, in 8 MB.
NUMBERS = """'{"total": 1, "order": {"id": 7, "items": [' || repeat('1,', 4000000) || '2]}}'"""


@pytest.fixture
def db(db):
    db.execute("CREATE TABLE o (id serial PRIMARY KEY, payload text)")
    call(db, "register_table", "o", "e")
    return db


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def send(db, folder, payload, **settings):
    """The stream's status after that payload and a small one, and how far the relay's memory rose."""
    stream = FileStream(db, folder, on_error="dead_letter", **settings).start()
    relay = stream.status()["relay_pid"]
    before = peak_bytes(relay)
    db.execute(f"""INSERT INTO o (payload) VALUES ({payload}), ('{{}}')""")
    db.wait_for_delivery("s", 120)
    assert stream.status()["relay_pid"] == relay
    return stream.status(), peak_bytes(relay) - before


@pytest.mark.parametrize("condition", ["$.payload.total > 0", "$.payload.order ? (@.id * 2 == 14).id == 7"])
def test_a_filter_reads_a_small_member_of_a_huge_payload(db, folder, condition):
    status, growth = send(db, folder, NUMBERS, filter=condition)
    assert (status["delivered"], status["filtered"], status["dead_lettered"]) == (1, 1, 0)
    assert growth < 80 * MB


def test_a_filter_searches_many_objects(db, folder):
    items = """'{"items": [' || repeat('{"sku": "a", "n": 1},', 400000) || '{"sku": "b"}]}'"""
    status, growth = send(db, folder, items, filter='exists($.payload.items[*] ? (@.sku == "b"))')
    assert (status["delivered"], status["dead_lettered"]) == (1, 0)
    assert growth < 160 * MB


@pytest.mark.parametrize(
    ("payload", "condition"),
    [
        (NUMBERS, "$.payload.order.items[*] == 2"),
        ("""'{' || repeat('"a":1,', 2000000) || '"b":2}'""", "$.payload.* == 2"),
        (
            """'{"a": [' || repeat('1,', 3000) || '1], "b": [' || repeat('2,', 3000) || '2]}'""",
            "exists($.payload.a[*] ? (@ == $.payload.b[*]))",
        ),
    ],
    ids=["every number", "every member", "every pair"],
)
def test_an_event_that_its_filter_cannot_afford_is_set_aside(db, folder, payload, condition):
    status, growth = send(db, folder, payload, filter=condition)
    assert (status["filtered"], status["dead_lettered"]) == (1, 1)
    assert "too much memory" in db.value("SELECT error FROM outbox.dead_letters")
    assert growth < 200 * MB


@pytest.mark.smoke
def test_a_client_of_the_plugin_goes_on_after_such_an_event(db):
    slot = Slot(db)
    long = {"a": [1] * 3000, "b": [2] * 3000}
    db.execute("INSERT INTO o (payload) VALUES (%s), (%s)", [json.dumps(long), '{"a": [1], "b": [1]}'])
    condition = "exists($.payload.a[*] ? (@ == $.payload.b[*]))"
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="too much memory"):
        slot.events(filter=condition)
    assert [event["data"] for event in slot.events(filter=condition, on_error="skip")] == [
        {"a": [1], "b": [1]}
    ]


def test_a_payload_with_a_million_members_is_not_expanded(db, folder):
    members = (
        """(SELECT '{' || string_agg(format('"%s":1', n), ',') || '}' FROM generate_series(1, 1000000) n)"""
    )
    options = {"compat": "debezium", "expand_payload": True}
    status, growth = send(db, folder, members, format="payload", options=options)
    assert status["delivered"] == 2
    assert growth < 140 * MB


def test_many_objects_of_few_shapes_are_expanded(db, folder):
    shapes = '{"a": 1, "b": null},{"c": {"d": 2}},{"c": {"d": 2}},'
    items = f"""'{{"items": [' || repeat('{shapes}', 130000) || '{{"a": 1}}]}}'"""
    send(db, folder, items, format="payload", options={"compat": "debezium", "expand_payload": True})
    assert (folder / "s.jsonl").read_text().count('{"a":null,"c":{"d":2}}') == 260000


# Objects are lists of pairs, so that a name can be repeated.
NAMES = st.sampled_from(
    ['"a"', '"b"', '"ab"', '"\\u0061"', '"é"', '"\\u00e9"', '"q\\".*"', '""', '"payload"']
)
SCALARS = st.sampled_from(
    ["0", "1", "-1.50", "2e30", "1E-3", "true", "false", "null", '"a"', '"é]"', '"\\n"']
)
DOCUMENTS = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=4).map(lambda values: "[ " + " ,".join(values) + "]")
        | st.lists(st.tuples(NAMES, inner), max_size=5).map(
            lambda pairs: "{" + ", ".join(f"{name} :\n{value}" for name, value in pairs) + " }"
        )
    ),
)
CONDITIONS = [
    "$.payload.a == 1",
    "strict $.payload.a.b > 0",
    '$.payload."é" == "é]"',
    'exists($.payload."q\\".*")',
    'exists($.payload."")',
    "$.payload.size() > 1",
    "$.payload[last] == null",
    "$.payload[33] == 33",
    "$.payload.k40 == 40",
    "exists($.payload ? (@.a == $.payload.ab))",
    '$.payload.a.type() == "object"',
    "$.payload.* == true",
    "strict $.payload.** == -1.5",
    '$.payload.keyvalue().key == "ab"',
    '$.payload.keyvalue().value like_regex "^\\n"',
    "$.payload.payload * 2 > 1",
]


@pytest.mark.smoke
@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1"])
def test_a_filter_answers_as_the_server_does(cluster, admin, encoding):
    db = cluster.create_database(encoding=encoding)
    db.execute("CREATE TABLE o (id serial PRIMARY KEY, payload json)")
    call(db, "register_table", "o", "e")
    slot = Slot(db)

    @settings(
        max_examples=400,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(DOCUMENTS)
    @example(json.dumps(list(range(70))))
    @example(json.dumps({f"k{n}": n for n in range(70)} | {"é": "é]", 'q".*': {}, "": [], "ab": "\n"}))
    @example('{"a": {"b": 0}, "ab": 1, "\\u0061": {"b": 1, "c": -1.5}, "payload": 1, "b": true}')
    @example('[{"a": 1, "ab": 1.0}, null]')
    def insert(document):
        db.execute("INSERT INTO o (payload) VALUES (%s)", [f" {document} "])

    insert()
    matching = (
        "SELECT id::text FROM o WHERE jsonb_build_object('payload', payload) @@ %s::jsonpath ORDER BY o.id"
    )
    for condition in CONDITIONS:
        expected = db.column(matching, [condition])
        assert expected, condition
        assert [event["id"] for event in slot.events(filter=condition, on_error="skip")] == expected, (
            condition
        )
    db.close()
