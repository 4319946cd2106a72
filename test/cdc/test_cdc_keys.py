"""The events of a register_cdc table rebuild it by key, also where keys pass from row to row."""

import json

import psycopg
import pytest

from harness.changes import Slot
from harness.streams import FileStream, call
from mirror.consumer import Mirror

LARGE = "x" * 3000
FULL = "ALTER TABLE t REPLICA IDENTITY FULL"


def mirrored(events):
    mirror = Mirror()
    for event in events:
        mirror.apply(event)
    return sorted(mirror.rows.values(), key=lambda row: row["id"])


def table(db):
    return db.dicts("TABLE t ORDER BY id")


def brief(events):
    return [(event["op"], *event["data"].values()) for event in events]


def register(db, definition, *, key="{id}"):
    db.execute(f"CREATE TABLE t {definition}")
    call(db, "register_cdc", "t", "t", key_columns=key)
    return Slot(db)


@pytest.mark.parametrize(
    "definition",
    [
        f"(id int PRIMARY KEY DEFERRABLE); {FULL}",
        f"(id int UNIQUE DEFERRABLE, n serial PRIMARY KEY); {FULL}",
        f"(id int); {FULL}",
        "(id int, n serial, PRIMARY KEY (id, n))",
    ],
)
def test_keys_that_shift_and_swap(db, definition):
    slot = register(db, definition)
    db.execute("INSERT INTO t VALUES (1), (2), (3)")
    for change in ("id + 1", "6 - id", "id - 1"):
        db.execute(f"UPDATE t SET id = {change}")
        assert mirrored(slot.events()) == table(db)


def test_only_the_events_of_a_shared_key_trade_places(db):
    call(db, "create_event_type", "e")
    slot = register(db, f"(id int PRIMARY KEY DEFERRABLE, name text); {FULL}")
    db.execute("INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    db.execute(
        """UPDATE t SET id = id + 1; SELECT outbox.emit('e', '{"n": 0}');
        UPDATE t SET name = 'c' WHERE id = 3"""
    )
    events = slot.events()
    assert brief(events[2:]) == [
        *[("delete", 1, "a"), ("delete", 2, "b"), ("create", 2, "a"), ("create", 3, "b")],
        *[("create", 0), ("update", 3, "c")],
    ]
    for i, event in enumerate(events):
        assert slot.events(after=event["sequence"]) == events[i + 1 :]
    positions = [change["source"]["lsn"] for change in slot.events(format="debezium", schema="false")]
    assert positions == sorted(positions)


def test_a_client_that_confirms_part_of_a_shift_gets_the_rest(db):
    slot = register(db, f"(id int PRIMARY KEY DEFERRABLE); {FULL}")
    db.execute("INSERT INTO t VALUES (1), (2); UPDATE t SET id = id + 1")
    events = slot.events()
    db.execute(
        "SELECT pg_replication_slot_advance(%(slot)s, max(lsn))"
        " FROM pg_logical_slot_peek_changes(%(slot)s, NULL, NULL)",
        {"slot": db.name},
    )
    assert events and slot.events() == events


def test_a_client_hears_from_the_server_while_held_events_are_filtered_out(db):
    register(db, f"(id int PRIMARY KEY DEFERRABLE, numbers int[]); {FULL}")
    db.execute("INSERT INTO t SELECT i, array_fill(i, '{50}') FROM generate_series(1, 15000) i")
    # It keeps the first and the last row, and takes so long for the others that the test ends among them.
    slow = "$.payload.id % 14999 == 1" + " || exists($.payload.numbers[*] ? (@ != $.payload.numbers[*]))" * 4
    with psycopg.connect(db.dsn, replication="database", options="-c wal_sender_timeout=6s") as client:
        link = client.pgconn

        def next_is_keepalive():
            return link.get_copy_data(0)[1][:1] == b"k"

        link.exec_(f"START_REPLICATION SLOT {db.name} LOGICAL 0/0 (filter '{slow}')".encode())
        while next_is_keepalive():
            link.put_copy_data(b"r" + bytes(33))
            link.flush()
        assert next_is_keepalive()
        db.execute("SELECT pg_terminate_backend(%s, 30000)", [link.backend_pid])
        client.close()


def test_a_row_that_only_visits_a_key_leaves_its_owner_alone(db):
    slot = register(db, f"(id int PRIMARY KEY INITIALLY DEFERRED, name text); {FULL}")
    db.execute("INSERT INTO t VALUES (1, 'owner')")
    db.execute("INSERT INTO t VALUES (1, 'guest'); UPDATE t SET id = 2 WHERE name = 'guest'")
    assert brief(slot.events()) == [("create", 1, "owner"), ("create", 2, "guest")]


def test_a_key_of_many_rows_keeps_every_event(db):
    slot = register(db, "(id int, line int, PRIMARY KEY (id, line))")
    db.execute("INSERT INTO t VALUES (1, 1), (1, 2), (1, 3), (2, 1); DELETE FROM t WHERE line = 1")
    assert brief(slot.events()) == [
        *[("create", 1, 1), ("create", 1, 2), ("create", 1, 3), ("create", 2, 1)],
        *[("delete", 1, 1), ("delete", 2, 1)],
    ]


@pytest.mark.smoke
def test_a_stream_sends_a_shift_that_outgrows_memory_among_bad_events(db, folder):
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, n int); {FULL}")
    db.execute("INSERT INTO t SELECT i, i FROM generate_series(1, 4000) i")
    db.execute(f"ALTER DATABASE {db.name} SET work_mem = '64kB'")
    call(db, "register_cdc", "t", "t")
    call(db, "create_event_type", "e")
    stream = FileStream(db, folder, filter="1 / $.payload.n > 0", on_error="dead_letter").start()
    db.execute("""
        UPDATE t SET id = id + 1; SELECT outbox.emit('e', '{"n": 0}') FROM generate_series(1, 600);
        UPDATE t SET n = n + 1 WHERE id < 100""")
    assert mirrored(stream.events()) == table(db)
    assert db.value("SELECT count(*) FROM outbox.dead_letters") == 600


@pytest.mark.parametrize("is_replay", [False, True])
def test_a_snapshot_has_the_rows_that_replaced_their_likes(db, folder, is_replay):
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY INITIALLY DEFERRED); {FULL}")
    db.execute("INSERT INTO t VALUES (1), (2), (3)")
    stream = FileStream(db, folder, start="latest" if is_replay else "initial").start()
    stream.pause()
    call(db, "register_cdc", "t", "t")
    if is_replay:
        call(db, "replay", "s", "-infinity")
    db.execute("UPDATE t SET id = id + 1")
    db.execute("INSERT INTO t VALUES (3); DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t WHERE id = 3)")
    stream.resume()
    assert mirrored(stream.events()) == table(db)


@pytest.mark.parametrize(
    "steps",
    [
        "ALTER TABLE t DETACH PARTITION p; ALTER TABLE t ATTACH PARTITION p FOR VALUES IN (1); {move}",
        "{move}; DROP TABLE p",
    ],
)
def test_a_row_that_changes_partition_before_the_first_snapshot(db, folder, steps):
    db.execute("""
        CREATE TABLE t (id int, part int, PRIMARY KEY (id, part)) PARTITION BY LIST (part);
        CREATE TABLE p PARTITION OF t FOR VALUES IN (1); CREATE TABLE q PARTITION OF t DEFAULT;
        INSERT INTO t VALUES (1, 1)""")
    call(db, "register_cdc", "t", "t", key_columns="{id}")
    stream = FileStream(db, folder, "{other}").start()
    stream.pause()
    call(db, "alter_stream", "s", event_types="{t}")
    db.execute(steps.format(move="UPDATE t SET part = 2"))
    stream.resume()
    assert mirrored(stream.events()) == table(db)


def test_a_snapshot_with_other_values_has_another_id(db, folder):
    db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    call(db, "register_cdc", "t", "t")
    stream = FileStream(db, folder).start()
    db.execute("ALTER TABLE t ADD n int DEFAULT 5")
    call(db, "replay", "s", "-infinity")
    first, again = stream.events()
    assert again["data"] == {"id": 1, "n": 5} and again["id"] != first["id"]


def test_a_new_key_brings_the_row_s_large_values(db):
    slot = register(
        db, "(id int PRIMARY KEY, big text, packed text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL"
    )
    packed = "(SELECT string_agg(repeat(md5(i::text), 9), '') FROM generate_series(1, 500) i)"
    db.execute(f"INSERT INTO t SELECT i, '{LARGE}', {packed} FROM generate_series(1, 2) i")
    db.execute("UPDATE t SET id = -id")
    assert [event["data"] for event in slot.events() if "oldkey" in event] == table(db)[::-1]

    # A value that has been vacuumed away was replaced by a later change.
    db.execute("UPDATE t SET big = 'small' WHERE id = -1")
    db.execute("VACUUM t")
    assert mirrored(slot.events()) == table(db)

    # After a rewrite, the consumer takes them from the old key.
    db.execute("VACUUM FULL t")
    events = slot.events()
    assert json.loads(events[3]["unchanged"]) == ["big", "packed"] and mirrored(events) == table(db)
    db.execute("DROP TABLE t")
    assert slot.events() == events


def test_a_truncate_is_an_event_that_says_which_rows_went(db):
    slot = register(
        db,
        """(id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10) PARTITION BY HASH (id);
        CREATE TABLE low0 PARTITION OF low FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE low1 PARTITION OF low FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        CREATE TABLE high PARTITION OF t DEFAULT""",
    )
    db.execute("INSERT INTO t SELECT generate_series(1, 12)")
    for part in ("low0", "low", "t"):
        db.execute(f"TRUNCATE {part}")
        assert mirrored(slot.events()) == table(db)
