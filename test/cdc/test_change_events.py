"""The debezium format, where the real Debezium is no guide or loses something."""

import base64
import json
import os
import shutil
from decimal import Decimal

import psycopg
import pytest

from harness import column_types, machine
from harness.changes import Slot
from harness.streams import FileStream, call


@pytest.fixture
def slot(db):
    return Slot(db)


def changes(slot, **options):
    return slot.events(format="debezium", **options)


def fields(event):
    return {field["field"]: field for field in event["schema"]["fields"][1]["fields"]}


def rows(event):
    return event["payload"]["op"], event["payload"]["before"], event["payload"]["after"]


def test_a_go_consumer_reads_it(db, folder):
    if not shutil.which("go"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Go is not installed")
    db.execute(column_types.SETUP)
    column_types.create_table(db, "t")
    column_types.insert_rows(db, "t", 0)
    call(db, "register_cdc", "t", "t", "{insert,update,delete,truncate}")
    stream = FileStream(db, folder, format="debezium", options={"topic.prefix": "shop"}).start()
    db.execute("ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (-1)")
    db.execute("UPDATE t SET int4 = 5 WHERE id = 0; DELETE FROM t WHERE id = 1; TRUNCATE t")
    sent = stream.events()

    program = machine.ROOT / "test/go_consumer/main.go"
    output = machine.run("go", "run", program, input=stream.path.read_text())
    read = [json.loads(line) for line in output.splitlines()]
    assert "".join(event["payload"]["op"] for event in read) == "r" * column_types.ROWS + "cudt"
    for ours, theirs in zip(sent, read, strict=True):
        assert rows(theirs) == rows(ours)
        assert theirs["payload"]["ts_ms"] == ours["payload"]["ts_ms"] > 0
        source = theirs["payload"]["source"]
        assert source == {name: ours["payload"]["source"][name] for name in source}
        assert source["txId"] > 0 and source["lsn"] > 0 and source["name"] == "shop"
        assert list(fields(theirs)) == ["id", *column_types.TYPES]
    marks = [event["payload"]["source"]["snapshot"] for event in read]
    assert marks == ["first", *["true"] * (column_types.ROWS - 2), "last", *["false"] * 4]


def test_a_value_that_debezium_loses_is_kept(db, slot):
    db.execute("""
        CREATE TYPE pair AS (a int, b text); CREATE TYPE size AS ENUM ('s');
        CREATE TABLE t (id int PRIMARY KEY, n numeric(5,2), grid int[], sizes size[], d int DEFAULT 5,
                        name name, hundreds numeric(5,-2), pair pair,
                        twice int GENERATED ALWAYS AS (id * 2) STORED)""")
    call(db, "register_cdc", "t", "t")
    db.execute("INSERT INTO t VALUES (1, 'NaN', '{{1,2},{3,4}}', '{s,NULL}', NULL, 'a', 12300, (1, 'x y'))")
    db.execute("INSERT INTO t VALUES (2, 1.28, '{1}', '{s}')")
    odd, plain = changes(slot)
    assert odd["payload"]["after"] == {
        **{"id": 1, "n": "NaN", "grid": "[[1,2],[3,4]]", "sizes": ["s", None], "d": None, "name": "a"},
        **{"hundreds": "ew==", "pair": base64.b64encode(b'(1,"x y")').decode(), "twice": 2},
    }
    assert [fields(event)["n"]["type"] for event in (odd, plain)] == ["string", "bytes"]
    assert [fields(event)["grid"]["type"] for event in (odd, plain)] == ["string", "array"]
    assert [fields(event)["sizes"]["items"]["optional"] for event in (odd, plain)] == [True, False]
    assert fields(odd)["hundreds"]["parameters"]["scale"] == "-2"
    assert plain["payload"]["after"]["n"] == "AIA="
    assert "pair" not in fields(changes(slot, include_unknown_datatypes="false")[0])


def test_decimals_keep_every_digit(db, slot):
    db.execute("CREATE TABLE t (id serial PRIMARY KEY, n numeric)")
    call(db, "register_cdc", "t", "t")
    db.execute("""
        INSERT INTO t (n) SELECT sign * (2::numeric ^ bits + step) * scale
        FROM generate_series(0, 140) bits, unnest('{-1,1}'::int[]) sign, unnest('{-1,0}'::int[]) step,
             unnest('{1,0.001}'::numeric[]) scale""")
    expected = db.column("SELECT n FROM t ORDER BY id")
    for event, number in zip(changes(slot, schema="false"), expected, strict=True):
        value = event["after"]["n"]
        data = base64.b64decode(value["value"])
        unscaled = int.from_bytes(data, "big", signed=True)
        assert Decimal(f"{unscaled}e-{value['scale']}") == number
        assert len(data) == (unscaled if unscaled >= 0 else ~unscaled).bit_length() // 8 + 1


def test_an_unchanged_large_value_is_never_null(db, slot):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int, words text, floats float8[]);
        ALTER TABLE t ALTER words SET STORAGE EXTERNAL, ALTER floats SET STORAGE EXTERNAL""")
    call(db, "register_cdc", "t", "t", "{update}")
    db.execute("INSERT INTO t VALUES (1, 0, repeat('x', 3000), array_fill(1, '{900}')); UPDATE t SET n = 1")
    (event,) = changes(slot, unavailable_value_placeholder="?")
    assert event["payload"]["after"] == {"id": 1, "n": 1, "words": "?", "floats": "?"}
    assert fields(event)["floats"]["type"] == "string"


def test_a_capture_describes_the_business_row(db, slot):
    db.execute(column_types.SETUP)
    column_types.create_table(db, "t")
    call(db, "capture", "t", "captured")
    call(db, "register_cdc", "t", "changed")
    column_types.insert_rows(db, "t", 0)
    captured, changed = (changes(slot, event_types=name) for name in ("captured", "changed"))
    assert len(captured) == column_types.ROWS
    # A capture's payload is JSON, which has no negative zero, and whose null is also that of SQL.
    inexact = {"json", "jsonb", "json[]", "jsonb[]"}
    for ours, direct in zip(captured, changed, strict=True):
        assert ours["schema"] == direct["schema"]
        assert ours["payload"]["source"]["table"] == "t"
        after, expected = ours["payload"]["after"], direct["payload"]["after"]
        assert {name for name in expected if after[name] != expected[name]} <= inexact
    assert rows(captured[0])[2]["jsonb"] == rows(changed[0])[2]["jsonb"]


def test_a_capture_shows_only_its_columns_under_their_first_names(db, slot):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, day date, secret text DEFAULT 'hush')")
    call(db, "capture", "t", "e", columns="{id,day}")
    db.execute("INSERT INTO t VALUES (1, '1970-01-02'); ALTER TABLE t RENAME day TO born")
    db.execute("UPDATE t SET born = born + 1; DELETE FROM t")
    assert [rows(event) for event in changes(slot)] == [
        ("c", None, {"id": 1, "day": 1}),
        ("u", None, {"id": 1, "day": 2}),
        ("d", {"id": 1, "day": 2}, None),
    ]
    call(db, "emit", "e", '{"\\u0069d": 2, "more": [1]}')
    assert rows(changes(slot)[-1]) == ("c", None, {"id": 2, "more": "[1]"})
    assert not any("secret" in line or "hush" in line for line in slot.lines(format="debezium"))


def test_a_capture_can_include_the_old_row(db, slot):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, day date, gone bool)")
    call(db, "capture", "t", "e", columns="{id,day}", deleted_when="gone", include_before=True)
    db.execute("INSERT INTO t VALUES (1, '1970-01-02', false); UPDATE t SET day = day + 1")
    db.execute("UPDATE t SET day = NULL, gone = true")
    assert [rows(event) for event in changes(slot)] == [
        ("c", None, {"id": 1, "day": 1}),
        ("u", {"id": 1, "day": 1}, {"id": 1, "day": 2}),
        ("d", {"id": 1, "day": 2}, None),
    ]


def test_the_children_of_an_aggregate_are_a_json_field(db, slot):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, day date); CREATE TABLE lines (t int PRIMARY KEY REFERENCES t)"
    )
    call(db, "capture_aggregate", "t", "e", children="{lines}")
    db.execute("INSERT INTO t VALUES (1, '1970-01-02'); INSERT INTO lines VALUES (1)")
    (event,) = changes(slot)
    after = event["payload"]["after"]
    assert (after["day"], json.loads(after["lines"])) == (1, [{"t": 1}])
    assert fields(event)["lines"]["name"] == "io.debezium.data.Json"


def test_what_a_transform_gives_is_no_business_row(db, slot):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY);
        CREATE FUNCTION f(jsonb) RETURNS outbox.message
        RETURN ROW('e', 'k', '{"id": "text"}', NULL)::outbox.message""")
    call(db, "capture", "t", "e", transform="f")
    db.execute("INSERT INTO t VALUES (1)")
    (event,) = changes(slot, schema="false")
    assert event["source"]["table"] == "t_e_outbox"
    assert json.loads(event["after"]["payload"]) == {"id": "text"}


def test_any_other_outbox_describes_its_own_row(db, slot):
    call(db, "create_event_type", "e")
    id = call(db, "emit", "e", {"n": 1}, key="k")
    db.execute("CREATE TABLE own (id int PRIMARY KEY, payload bytea)")
    call(db, "register_table", "own")
    db.execute("INSERT INTO own VALUES (1, 'a')")
    emitted, own = changes(slot, schema="false")
    assert (emitted["after"]["id"], emitted["after"]["key"]) == (str(id), "k")
    assert json.loads(emitted["after"]["payload"]) == {"n": 1}
    assert own["after"] == {"id": 1, "payload": "YQ=="}


def test_new_enum_labels_and_columns_change_the_schema(db, slot):
    db.execute("CREATE TYPE size AS ENUM ('s'); CREATE TABLE t (id int PRIMARY KEY, size size)")
    call(db, "register_cdc", "t", "t")
    db.execute("INSERT INTO t VALUES (1); ALTER TYPE size ADD VALUE 'm'")
    db.execute("INSERT INTO t VALUES (2, 'm'); ALTER TABLE t ADD n int; INSERT INTO t VALUES (3)")
    first, second, third = map(fields, changes(slot))
    assert [each["size"]["parameters"]["allowed"] for each in (first, second)] == ["s", "s,m"]
    assert (list(second), list(third)) == (["id", "size"], ["id", "size", "n"])


def test_a_dead_letter_keeps_its_change(db, folder):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, day date, doc jsonb); ALTER TABLE t REPLICA IDENTITY FULL"
    )
    call(db, "register_cdc", "t", "t")
    stream = FileStream(db, folder, on_error="dead_letter", filter="$.payload.id / 0 > 1").start()
    db.execute("INSERT INTO t VALUES (1, '1970-01-02', 'null'); UPDATE t SET day = day + 1")
    assert stream.events() == []
    db.execute("DROP TABLE t")
    call(db, "alter_stream", "s", format="debezium", reset="{filter}")
    insert, update = db.column("SELECT id FROM outbox.dead_letters")
    call(db, "redrive", "s", update)
    stream.events()
    call(db, "redrive", "s", insert, {"id": 1, "day": "1970-01-10", "doc": [1]})
    assert [rows(event) for event in stream.events()] == [
        ("u", {"id": 1, "day": 1, "doc": "null"}, {"id": 1, "day": 2, "doc": "null"}),
        ("c", None, {"id": 1, "day": 9, "doc": "[1]"}),
    ]


def test_another_encoding_and_a_replication_origin(cluster):
    with cluster.database() as admin:
        admin.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    db = cluster.database("latin")
    try:
        db.execute("""
            CREATE EXTENSION pg_outbox; CREATE TABLE "é" ("ü" text PRIMARY KEY DEFAULT 'ß');
            ALTER TABLE "é" REPLICA IDENTITY FULL; SELECT outbox.register_cdc('"é"', 't')""")
        slot = Slot(db)
        db.execute("SELECT pg_replication_origin_create('far'), pg_replication_origin_session_setup('far')")
        db.execute("""INSERT INTO "é" VALUES ('ñ'); UPDATE "é" SET "ü" = 'ñ'""")
        db.execute("SELECT pg_replication_origin_session_reset()")
        _, event = changes(slot)
        assert rows(event) == ("u", {"ü": "ñ"}, {"ü": "ñ"})
        assert fields(event)["ü"]["default"] == "ß"
        assert (event["payload"]["source"]["table"], event["payload"]["source"]["origin"]) == ("é", "far")
        db.execute("SELECT pg_replication_origin_drop('far')")
    finally:
        db.drop()


@pytest.mark.parametrize(
    "option, value, message",
    [
        ("decimal_handling_mode", "exact", "exact"),
        ("topic_prefix", "a b", "invalid topic_prefix"),
        ("tombstones_on_delete", "true", "only Kafka has tombstones"),
    ],
)
def test_bad_options(slot, option, value, message):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
        changes(slot, **{option: value})
