"""A catch-up keeps the order of a key across the outboxes and partitions that it merges."""

import pytest

from harness.machine import give_to_server
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until


@pytest.mark.parametrize(
    "command",
    [
        "VACUUM FULL f_outbox",
        "ALTER TABLE f_outbox ADD x float DEFAULT random()",
        "VACUUM FREEZE f_outbox",
        "SELECT",
    ],
)
def test_maintenance_during_a_catch_up_lets_no_row_overtake(db, folder, command):
    call(db, "create_event_type", "e")
    call(db, "create_event_type", "f")
    emit_numbers(db, "e", 1, 1)
    stream = FileStream(db, folder / "missing")
    wait_until(lambda: db.value("SELECT slot_is_ready FROM outbox._stream_states"))
    db.wait_for_state("s", "retrying")
    stream.pause()
    emit_numbers(db, "e", 2, 2)
    emit_numbers(db, "f", 3, 3)
    db.execute(command)
    (folder / "missing").mkdir()
    give_to_server(folder / "missing")
    stream.resume()
    assert list(dict.fromkeys(stream.numbers())) == [1, 2, 3]


@pytest.fixture
def parted(db):
    db.execute("""CREATE TABLE parted (id int, part int, payload jsonb, PRIMARY KEY (id, part))
                      PARTITION BY LIST (part);
                  CREATE TABLE old PARTITION OF parted FOR VALUES IN (0)""")


def write_to_both_partitions(db):
    db.execute("CREATE TABLE new PARTITION OF parted FOR VALUES IN (1)")
    for number in (1, 2, 3, 4):
        db.execute("INSERT INTO parted VALUES (%s, %s, %s)", [number, number % 2, f'{{"n": {number}}}'])


@pytest.mark.usefixtures("parted")
def test_a_partition_that_comes_before_the_catch_up_begins_is_part_of_it(db, folder):
    call(db, "register_table", "parted", order_column="id", append_only=True)
    stream = FileStream(db, folder)
    role = stream.hand_over("parted")
    stream.pause()
    db.execute(f"REVOKE SELECT ON parted FROM {role}")
    db.execute(f"GRANT SELECT ON parted TO {role}")
    write_to_both_partitions(db)
    stream.resume()
    assert stream.numbers() == [1, 2, 3, 4]


@pytest.mark.usefixtures("parted")
def test_a_row_that_has_left_such_a_partition_is_not_deleted_after_its_snapshot(db, folder):
    call(db, "register_cdc", "parted", "row")
    stream = FileStream(db, folder, "{other}").start()
    stream.pause()
    call(db, "alter_stream", "s", event_types="{row}")
    db.execute("CREATE TABLE new PARTITION OF parted FOR VALUES IN (1)")
    db.execute("INSERT INTO parted VALUES (1, 0), (2, 1)")
    db.execute("UPDATE parted SET part = 0")
    stream.resume()
    assert [(event["op"], event["data"]["id"]) for event in stream.events()] == [
        ("snapshot", 1),
        ("snapshot", 2),
    ]


def test_a_new_outbox_does_not_follow_a_gained_one_past_the_backlog(db, folder):
    call(db, "create_event_type", "e")
    call(db, "create_event_type", "gained")
    stream = FileStream(db, folder, "{e,new}").start()
    stream.pause()
    call(db, "alter_stream", "s", event_types="{e,new,gained}")
    emit_numbers(db, "e", 1, 1)
    call(db, "create_event_type", "new")
    emit_numbers(db, "new", 2, 2)
    stream.resume()
    assert stream.numbers() == [1, 2]
