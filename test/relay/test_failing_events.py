"""An event or a topic that the sink keeps failing on holds up only itself."""

import json

import pytest

from harness.nakadi import Nakadi
from harness.sqs import Sqs
from harness.streams import call, emit_numbers
from harness.waiting import wait_until
from harness.web import HANG_UP, Reply


def start(db, kind, sink_options, **settings):
    for event_type in ("a", "b"):
        call(db, "create_event_type", event_type)
    call(db, "create_sink", "sink", kind, sink_options)
    call(db, "create_stream", "s", "sink", ["*"], **settings)
    db.wait_for_delivery("s")


def emit(db, payload, key="held", event_type="a"):
    return str(call(db, "emit", event_type, payload, key=key))


def fail_on_poison(receiver, reply):
    receiver.rule = lambda request: reply if b"poison" in request.body else None


def accepted(receiver):
    bodies = [request.json() for request in list(receiver.accepted)]
    return [event for body in bodies for event in (body if isinstance(body, list) else [body])]


def numbers_of(receiver, key):
    return [event["data"].get("n") for event in accepted(receiver) if event["partitionkey"] == key]


def await_status(db, timeout=30, **expected):
    def current():
        status = db.status("s")
        return status if expected.items() <= status.items() else None

    return wait_until(current, timeout, lambda: str(db.status("s")))


@pytest.mark.parametrize(
    ("reply", "batch"),
    [
        pytest.param(Reply(500), False, marks=pytest.mark.smoke),
        (Reply(410), True),
        (Reply(431), False),
        (HANG_UP, True),
    ],
    ids=["500", "410 in a batch", "431", "hang-up in a batch"],
)
def test_other_keys_go_on_and_the_event_can_be_skipped(db, receiver, reply, batch):
    fail_on_poison(receiver, reply)
    start(db, "http", {"url": receiver.url, "batch": batch}, on_error="skip")
    with db.connection.transaction():
        emit_numbers(db, "a", 0, 29, keys=10)
        poison = emit(db, {"poison": 1})
        emit(db, {"n": 1})
        emit_numbers(db, "a", 30, 199, keys=10)

    status = await_status(db, delivered=200, blocked_event_id=poison)
    assert (status["state"], status["skipped"], numbers_of(receiver, "held")) == ("retrying", 0, [])

    call(db, "skip_event", "s", poison)
    db.wait_for_delivery("s")
    assert numbers_of(receiver, "held") == [1]
    for key in range(10):
        assert numbers_of(receiver, str(key)) == list(range(key, 200, 10))
    assert db.rows("SELECT id, error FROM outbox.dead_letters") == [(poison, status["last_error"])]
    await_status(db, state="streaming", blocked_event_id=None)


def test_an_event_is_named_again_after_a_restart(db, receiver):
    fail_on_poison(receiver, Reply(500))
    start(db, "http", {"url": receiver.url})
    first, second = emit(db, {"poison": 1}), emit(db, {"poison": 2}, key="other")
    relay = await_status(db, blocked_event_id=first)["relay_pid"]
    db.execute("SELECT pg_terminate_backend(%s, 10000)", [relay])
    for poison in (first, second):
        await_status(db, blocked_event_id=poison)
        call(db, "skip_event", "s", poison)
    db.wait_for_delivery("s")
    assert db.column("SELECT id FROM outbox.dead_letters") == [first, second]


def test_a_redrive_that_keeps_failing_can_be_skipped_again(db, receiver):
    fail_on_poison(receiver, Reply(500))
    start(db, "http", {"url": receiver.url})
    poison = emit(db, {"poison": 1})
    for attempts in (1, 2):
        if attempts == 2:
            call(db, "redrive", "s")
        await_status(db, blocked_event_id=poison)
        call(db, "skip_event", "s", poison)
        db.wait_for_delivery("s")
        assert db.rows("SELECT attempts, redriving FROM outbox.dead_letters") == [(attempts, False)]


def test_a_skip_that_comes_too_late_spares_a_replay(db, receiver):
    fail_on_poison(receiver, Reply(500))
    start(db, "http", {"url": receiver.url})
    poison = emit(db, {"poison": 1})
    await_status(db, blocked_event_id=poison)
    with db.connection.transaction():
        call(db, "skip_event", "s", poison)
        receiver.rule = None
        await_status(db, delivered=1)
    call(db, "replay", "s", "-infinity")
    db.wait_for_delivery("s")
    assert [event["id"] for event in accepted(receiver)] == [poison, poison]


def test_an_outage_names_no_event_and_stays_quiet(db, receiver):
    receiver.rule = Reply(503)
    start(db, "http", {"url": receiver.url}, on_error="dead_letter")
    emit_numbers(db, "a", 0, 299, keys=100)
    wait_until(lambda: receiver.requests and receiver.requests[-1].time - receiver.requests[0].time > 1)
    assert len(receiver.requests) < 30
    assert await_status(db, state="retrying")["blocked_event_id"] is None

    receiver.rule = None
    db.wait_for_delivery("s")
    assert len(accepted(receiver)) == 300 and db.status("s")["dead_lettered"] == 0


def test_more_events_than_the_window_holds_pass_a_failing_one(db, receiver):
    fail_on_poison(receiver, Reply(500))
    start(db, "http", {"url": receiver.url, "batch": True}, format="payload", options={"batch_size": 5000})
    poison = emit(db, {"poison": 1})
    await_status(db, blocked_event_id=poison)
    emit_numbers(db, "a", 1, 60_000, keys=10)
    await_status(db, 90, delivered=60_000)
    call(db, "skip_event", "s", poison)
    db.wait_for_delivery("s")
    assert sorted(payload["n"] for payload in accepted(receiver)) == list(range(1, 60_001))


def emit_bulky(db, event_type, key, other_type):
    """Emit 20 MB, five windows, and between its events as many small ones of the key "free"."""
    db.execute(
        f"""SELECT outbox.emit(%s, jsonb_build_object('n', n, 'pad', repeat('x', 100000)), key => {key}),
                   outbox.emit(%s, jsonb_build_object('n', n), key => 'free'::text)
            FROM generate_series(1, 200) n""",
        [event_type, other_type],
    )


@pytest.mark.parametrize("remedy", ["skip", "relent"])
def test_a_held_keys_backlog_does_not_fill_the_window(db, receiver, remedy):
    fail_on_poison(receiver, Reply(500))
    start(db, "http", {"url": receiver.url})
    with db.connection.transaction():
        poison = emit(db, {"poison": 1})
        emit_bulky(db, "a", "'held'::text", "a")
    await_status(db, delivered=200, blocked_event_id=poison)
    assert numbers_of(receiver, "held") == []

    if remedy == "skip":
        call(db, "skip_event", "s", poison)
    else:
        receiver.rule = None
    db.wait_for_delivery("s", 60)
    everything = list(range(1, 201))
    assert numbers_of(receiver, "free") == everything
    assert numbers_of(receiver, "held") == ([] if remedy == "skip" else [None]) + everything


def test_a_truncate_waits_only_for_the_events_of_its_table(db, receiver):
    db.execute("CREATE TABLE t (id text PRIMARY KEY)")
    call(db, "register_cdc", "t", "t")
    fail_on_poison(receiver, Reply(500))
    start(db, "http", {"url": receiver.url}, topic="all")
    poison = emit(db, {"poison": 1})
    db.execute("INSERT INTO t VALUES ('first'); TRUNCATE t; INSERT INTO t VALUES ('second')")
    await_status(db, delivered=3, blocked_event_id=poison)

    # This row has the key whose events are by then left in the WAL.
    emit_bulky(db, "a", "'held'::text", "a")
    db.execute("INSERT INTO t VALUES ('held'); INSERT INTO t VALUES ('third'); TRUNCATE t")
    await_status(db, delivered=204)
    receiver.rule = None
    db.wait_for_delivery("s", 60)
    changes = [event["data"].get("id") for event in accepted(receiver) if event["type"] == "t"]
    assert changes == ["first", None, "second", "third", "held", None]


def test_a_missing_topics_backlog_does_not_fill_the_window(db, receiver):
    receiver.rule = lambda request: Reply(404) if request.path == "/b" else None
    start(db, "http", {"url": receiver.url + "/{topic}"})
    with db.connection.transaction():
        first = emit(db, {"n": 0}, key="0", event_type="b")
        emit_bulky(db, "b", "mod(n, 100)", "a")
    await_status(db, 60, delivered=200, blocked_event_id=first)

    receiver.rule = None
    db.wait_for_delivery("s", 60)
    assert numbers_of(receiver, "free") == list(range(1, 201))
    for key in range(100):
        assert numbers_of(receiver, str(key)) == list(range(key, 201, 100))


def test_a_missing_nakadi_type_holds_up_no_other(db):
    with Nakadi() as nakadi:
        nakadi.create_event_type("a")
        start(db, "nakadi", {"url": nakadi.url}, on_error="skip")
        first, _ = (emit(db, {"n": n}, event_type="b") for n in (1, 2))
        emit_numbers(db, "a", 1, 20, keys=5)
        assert "does not exist" in await_status(db, delivered=20, blocked_event_id=first)["last_error"]

        call(db, "skip_event", "s", first)
        await_status(db, dead_lettered=1)
        nakadi.create_event_type("b", "undefined")
        db.wait_for_delivery("s")
        assert nakadi.events("b") == [{"n": 2}] and len(nakadi.events("a")) == 20


def test_a_missing_queue_holds_up_no_other(db):
    with Sqs() as sqs:
        account = sqs.url + "/123456789012"
        sqs.forward("AmazonSQS.CreateQueue", {"QueueName": "a"})
        start(db, "sqs", sqs.options(account + "/{topic}"), format="payload")
        stuck = emit(db, {"n": 0}, event_type="b")
        emit(db, {"n": 1})
        await_status(db, delivered=1, blocked_event_id=stuck)
        call(db, "skip_event", "s", stuck)
        db.wait_for_delivery("s")
        assert [json.loads(message["Body"]) for message in sqs.drain(account + "/a")] == [{"n": 1}]


def test_a_skipped_event_between_failing_ones_stays_skipped(db, receiver):
    receiver.rule = lambda request: Reply(503 if b"down" in request.body else 500)
    start(db, "http", {"url": receiver.url + "/{topic}"})
    emit(db, {"down": 1})
    for event in [emit(db, {"poison": n}, key=str(n), event_type="b") for n in range(2)]:
        await_status(db, blocked_event_id=event)
        call(db, "skip_event", "s", event)
        wait_until(lambda event=event: event in db.column("SELECT id FROM outbox.dead_letters"))
    receiver.rule = lambda request: None
    db.wait_for_delivery("s")
    assert [event["data"] for event in accepted(receiver)] == [{"down": 1}]


@pytest.mark.parametrize(
    ("on_error", "n", "counter"),
    [("dead_letter", "x", "dead_lettered"), ("skip", "x", "skipped"), ("skip", 0, "filtered")],
)
def test_an_unsent_event_behind_a_failing_one_counts_once(db, receiver, on_error, n, counter):
    fail_on_poison(receiver, Reply(500))
    start(db, "http", {"url": receiver.url}, on_error=on_error, filter="$.payload.n > 0")
    poison = emit(db, {"poison": 1, "n": 1})
    emit(db, {"n": n})
    emit(db, {"n": 2})
    await_status(db, blocked_event_id=poison, **{counter: 1})
    call(db, "skip_event", "s", poison)
    db.wait_for_delivery("s")
    expected = {"dead_lettered": 1, "skipped": 0, "filtered": 0}
    expected[counter] += 1
    assert expected.items() <= db.status("s").items()
