"""What each format makes of deletes, truncates and keys that it has no place for."""

from urllib.parse import unquote

import pytest

from harness.changes import Slot
from harness.streams import call

PARTITION = {"partition": {"schema": "public", "table": "t_1"}}


@pytest.fixture
def slot(db):
    db.execute("""CREATE TABLE t (id text PRIMARY KEY, region text) PARTITION BY HASH (id);
                  CREATE TABLE t_1 PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0)""")
    return Slot(db)


@pytest.mark.parametrize("category", ["business", "undefined"])
def test_nakadi_tells_a_delete_from_an_update(db, slot, category):
    call(db, "capture", "t", "t")
    db.execute("INSERT INTO t VALUES ('1', 'a'); UPDATE t SET region = 'b'; DELETE FROM t")
    _, update, delete = slot.events(format="nakadi", category=category)
    for event in (update, delete):
        event.pop("metadata", None)
    assert (update, delete) == ({"id": "1", "region": "b"}, {"id": "1", "region": "b", "data_op": "D"})


def test_a_deleted_nakadi_envelope_is_a_delete(db, slot):
    db.execute("CREATE TABLE own (id int, payload json); ALTER TABLE own REPLICA IDENTITY FULL")
    call(db, "register_table", "own", operations="{insert,delete}")
    db.execute(
        """INSERT INTO own VALUES (1, '{"metadata": {}, "data_op": "C", "data": {}}'); DELETE FROM own"""
    )
    assert [event["data_op"] for event in slot.events(format="nakadi")] == ["C", "D"]


def test_a_cloudevent_has_no_control_character_in_its_key(db, slot):
    call(db, "capture", "t", "t")
    db.execute("INSERT INTO t VALUES (%s)", ["5%\n\uffff"])
    [event] = slot.events()
    assert event["partitionkey"].isprintable() and event["percentencoded"] == "partitionkey"
    assert unquote(event["partitionkey"]) == event["data"]["id"] == "5%\n\uffff"


@pytest.mark.parametrize("transform", [None, "as_message"])
def test_every_format_sends_the_truncate_of_a_capture(db, slot, transform):
    db.execute("""CREATE FUNCTION as_message(change jsonb) RETURNS outbox.message
                  RETURN ROW(NULL, NULL, change -> 'after', NULL)::outbox.message""")
    call(db, "capture", "t", "t", on_truncate="event", transform=transform)
    db.execute("TRUNCATE t; TRUNCATE t_1")

    events = slot.events(filter='$.payload.region == "a"')
    assert [(event["op"], event["data"]) for event in events] == [("truncate", {}), ("truncate", PARTITION)]
    assert slot.events(format="payload", key_column="region") == [
        {"__op": "truncate"},
        PARTITION | {"__op": "truncate"},
    ]
    assert [(e["data_op"], e["data"]) for e in slot.events(format="nakadi")] == [("D", {}), ("D", PARTITION)]
    mark = {"data_op": "D"}
    assert slot.events(format="nakadi", category="undefined") == [mark, mark | PARTITION]
    changes = slot.events(format="debezium", schema="false")
    assert [(change["op"], change["before"], change["after"]) for change in changes] == [
        ("t", None, None),
        ("p", None, None),
    ]
    assert [change["source"]["table"] for change in changes] == ["t_t_outbox" if transform else "t", "t_1"]
