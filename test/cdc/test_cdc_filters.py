"""Filters and routing options on events that lack a part of their row."""

import psycopg
import pytest

from harness.changes import Slot
from harness.streams import FileStream, call, refusal

TENANT = '$.payload.tenant == "a"'


@pytest.fixture(autouse=True)
def table(db):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY, tenant text, note text);
                  ALTER TABLE t ALTER note SET STORAGE EXTERNAL;
                  SELECT outbox.register_cdc('t', 'e', '{insert,update,delete,truncate}')""")


def changes(events):
    return [(event["op"], event["data"].get("id")) for event in events]


def test_a_delete_that_the_filter_cannot_judge_is_neither_dropped_nor_sent(db, folder):
    db.execute("ALTER TABLE t REPLICA IDENTITY FULL")
    stream = FileStream(db, folder, filter=TENANT).start()
    db.execute("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'a'); DELETE FROM t WHERE id < 3")
    db.execute("ALTER TABLE t REPLICA IDENTITY DEFAULT; DELETE FROM t")
    cause = db.wait_for_state("s", "blocked")["last_error"]
    assert '"tenant"' in cause and "REPLICA IDENTITY FULL" in cause
    assert "REPLICA IDENTITY FULL" in refusal(
        db, f"SELECT outbox.create_stream('t', 's', '{{e}}', filter => '{TENANT}')"
    )

    call(db, "alter_stream", "s", on_error="dead_letter")
    assert changes(stream.events()) == [("create", 1), ("create", 3), ("delete", 1)]
    call(db, "redrive", "s")
    assert len(stream.events()) == 3
    [(letter, op)] = db.rows("SELECT id, op FROM outbox.dead_letters")
    call(db, "redrive", "s", letter, {"id": 3, "tenant": "a"})
    assert (op, changes(stream.events())[3:]) == ("delete", [("delete", 3)])


def test_a_filter_decides_only_by_what_the_change_has(db):
    slot = Slot(db)
    db.execute("""INSERT INTO t VALUES (1, 'a', repeat('x', 9000)); UPDATE t SET tenant = 'b';
                  UPDATE t SET id = 2, note = 'x'; DELETE FROM t""")

    def kept_and_bad(condition):
        db.notices.clear()
        kept = slot.events(filter=condition, on_error="skip")
        return [event["op"] for event in kept], sum("which the WAL lacks" in each for each in db.notices)

    long = '$.payload.note starts with "xx"'
    assert kept_and_bad(TENANT) == (["create"], 2)
    assert kept_and_bad(f'$.op == "delete" || {TENANT}') == (["create", "delete", "delete"], 0)
    assert kept_and_bad(f"$.payload.id == 2 && {TENANT}") == ([], 1)
    assert kept_and_bad(f'$.op != "delete" && {long}') == (["create"], 1)
    assert kept_and_bad(f'$.op != "delete" && {long} && {TENANT}') == (["create"], 0)
    assert kept_and_bad(f"($.payload.id - 5).abs() > 0 && !({TENANT})") == (["update", "create"], 2)


@pytest.mark.parametrize("query", [None, "SELECT json_build_object('id', $1, 'items', '[{\"n\": 1}]'::json)"])
def test_a_filter_on_an_aggregate_s_children_cannot_judge_its_delete(db, query):
    slot = Slot(db)
    db.execute("""CREATE TABLE carts (id int PRIMARY KEY);
                  CREATE TABLE items (cart int REFERENCES carts ON DELETE CASCADE, n int)""")
    call(db, "capture_aggregate", "carts", "cart", "{items}", query=query)
    db.execute("INSERT INTO carts VALUES (1); INSERT INTO items VALUES (1, 1)")
    db.execute("DELETE FROM carts")

    child = "$.payload.items[*].n == 1"
    with pytest.raises(psycopg.DataError, match='filter needs member "items"'):
        slot.events(filter=child)
    for condition in [f'$.op == "delete" || {child}', f"$.payload.id == 1 || {child}"]:
        assert changes(slot.events(filter=condition)) == [("create", 1), ("delete", 1)]
    if query is None:
        assert slot.events(filter="$.payload.of_another_table == 1") == []


def test_a_filter_on_rows_keeps_a_truncate(db):
    slot = Slot(db)
    db.execute("TRUNCATE t")
    on_rows = [TENANT, f"strict {TENANT}", '$.key == "1"', "$.payload.partition == 1"]
    for condition in [*on_rows, f'$.type == "e" && {TENANT}']:
        assert changes(slot.events(filter=condition)) == [("truncate", None)], condition
    for condition in [f'$.op != "truncate" && {TENANT}', f'$.source.table == "u" && {TENANT}']:
        assert slot.events(filter=condition) == [], condition


@pytest.mark.parametrize("event_type", ["e", "captured"])
def test_options_name_the_columns_of_a_business_row(db, receiver, event_type):
    db.execute("""ALTER TABLE t REPLICA IDENTITY FULL; SELECT outbox.capture('t', 'captured');
                  ALTER TABLE t RENAME note TO remark""")
    call(db, "create_sink", "hook", "http", {"url": receiver.url + "/{topic}"})
    note = "remark" if event_type == "e" else "note"
    options = {"compat": "debezium", "route_column": "tenant", "placements": f"{note}:header:note"}
    call(db, "create_stream", "s", "hook", [event_type], format="payload", options=options)
    db.wait_for_delivery("s")
    for statement in ["INSERT INTO t VALUES (1, 'a', 'n')", "DELETE FROM t", "TRUNCATE t"]:
        db.execute(statement)
        db.wait_for_delivery("s")
    sent = [(r.path, r.headers["outbox-key"], r.headers["note"], r.headers["op"]) for r in receiver.accepted]
    assert sent == [("/outbox.event.a", '"1"', "n", None), ("/outbox.event.a", '"1"', "n", "delete")]
    # The capture makes no event of an empty table's TRUNCATE. The CDC table's has no topic.
    assert db.status("s")["filtered"] == (1 if event_type == "e" else 0)
