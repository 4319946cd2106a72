"""An event type that changes under a running stream."""

import os
import signal

import pytest

from harness.nakadi import Nakadi
from harness.streams import call, emit_numbers
from harness.waiting import wait_until


@pytest.fixture
def nakadi(db):
    """With a stream that skips bad events of type "t"."""
    with Nakadi() as server:
        call(db, "create_event_type", "t")
        call(db, "create_sink", "sink", "nakadi", {"url": server.url})
        call(db, "create_stream", "s", "sink", ["*"], on_error="skip")
        yield server


def deliver(db, first, last, keys=50):
    emit_numbers(db, "t", first, last, keys)
    db.wait_for_delivery("s")


@pytest.mark.parametrize(
    "change", [("cleanup_policy", "compact_and_delete"), ("partition_strategy", "user_defined")], ids=str
)
@pytest.mark.parametrize("during_the_request", [False, True])
def test_a_rejection_counts_only_against_the_current_description(db, nakadi, change, during_the_request):
    event_type = nakadi.create_event_type("t", partitions=3)
    deliver(db, 0, 0)
    if during_the_request:
        nakadi.script.append(lambda _: setattr(event_type, *change))
    else:
        setattr(event_type, *change)
    deliver(db, 1, 200)
    assert sorted(event["data"]["n"] for event in nakadi.events("t")) == list(range(201))
    assert db.status("s")["skipped"] == 0


def test_an_event_is_not_bad_for_what_its_type_no_longer_demands(db, nakadi):
    nakadi.create_event_type("t", cleanup_policy="compact")
    deliver(db, 0, 0)
    call(db, "emit", "t", {"n": 1})
    db.wait_for_delivery("s")
    assert db.status("s")["skipped"] == 1

    nakadi.create_event_type("t")
    call(db, "emit", "t", {"n": 2})
    db.wait_for_delivery("s")
    assert [event["data"] for event in nakadi.events("t")] == [{"n": 2}]


@pytest.mark.parametrize("meanwhile", ["nothing", "an outage", "a new sender"])
def test_a_type_that_is_created_anew_gets_its_own_envelope(db, nakadi, meanwhile):
    nakadi.create_event_type("t", "data")
    deliver(db, 0, 0)
    del nakadi.event_types["t"]
    if meanwhile != "nothing":
        emit_numbers(db, "t", 1, 1)
        sender = db.wait_for_state("s", "retrying")["sender_pid"]
    if meanwhile == "a new sender":
        os.kill(sender, signal.SIGKILL)
        wait_until(lambda: db.status("s")["sender_pid"] not in (None, sender))
    nakadi.create_event_type("t", "business")
    if meanwhile == "nothing":
        emit_numbers(db, "t", 1, 1)
    db.wait_for_delivery("s")
    [event] = nakadi.events("t")
    assert event.keys() == {"metadata", "n"}


def test_a_late_207_is_waited_for(db, nakadi):
    nakadi.create_event_type("t")
    refusals = [False]
    nakadi.stores = lambda _: refusals.pop() if refusals else True
    nakadi.storage_timeout = 0.3
    deliver(db, 1, 3, keys=1)
    assert [event["data"]["n"] for event in nakadi.events("t")] == [1, 2, 3]


def test_only_a_type_that_comes_from_the_operation_needs_no_mark_of_a_delete(db, nakadi):
    for name in ("users.deleted", "user.created", "user.deleted"):
        nakadi.create_event_type(name, "undefined")
    db.execute("""
        CREATE TABLE users (id int PRIMARY KEY);
        SELECT outbox.capture('users', 'users.deleted'), outbox.capture('users', 'user.{op}')""")
    db.execute("INSERT INTO users VALUES (1); DELETE FROM users")
    db.wait_for_delivery("s")
    assert nakadi.events("users.deleted") == [{"id": 1}, {"id": 1, "data_op": "D"}]
    assert nakadi.events("user.deleted") == [{"id": 1}]
