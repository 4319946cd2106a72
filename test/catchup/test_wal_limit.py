"""outbox.max_retained_wal: a stream that holds back too much gives up its slot, if it can do without."""

import pytest

from harness.cluster import Cluster
from harness.stalling import BRISK, slots, wait_for_scheduler_steps
from harness.streams import FileStream, call, emit_numbers, numbers
from harness.waiting import wait_until
from harness.web import SILENCE, Reply

GAVE_UP = "gave up its replication slot"


@pytest.fixture(scope="module")
def cluster():
    settings = {"outbox.max_retained_wal": "2MB", "autovacuum": "off", "max_wal_size": "64MB"}
    with Cluster(BRISK | settings) as own:
        yield own


@pytest.fixture
def db(db):
    call(db, "create_event_type", "e")
    return db


def exceed_limit(db):
    db.execute("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 3000000))")
    db.execute("SELECT pg_current_xact_id()")


def wait_until_given_up(db):
    exceed_limit(db)
    wait_until(lambda: not slots(db), 10, lambda: db.status("s"))


def stream_to(db, receiver, **settings):
    call(db, "create_sink", "hook", "http", {"url": receiver.url, "batch": True})
    call(db, "create_stream", "s", "hook", ["*"], **settings)


def received(db, receiver):
    receiver.rule = None
    db.wait_for_delivery("s", 60)
    return numbers([event for request in receiver.accepted for event in request.json()])


def problems(db):
    return db.column("SELECT problem FROM outbox.diagnose()")


@pytest.mark.parametrize("answer", [Reply(503), SILENCE], ids=["down", "hung"])
def test_a_sink_that_stays_down_keeps_no_wal_and_loses_nothing(cluster, db, receiver, answer):
    start = len(cluster.log())
    call(db, "create_event_type", "f")
    stream_to(db, receiver, topic="both")
    db.wait_for_delivery("s")
    receiver.rule = answer
    emit_numbers(db, "e", 1, 2)
    emit_numbers(db, "f", 3, 4)
    wait_until(lambda: receiver.requests)
    wait_until_given_up(db)

    # The relay goes on trying, and makes no slot for that.
    wait_until(lambda: db.status("s")["state"] in ("catching_up", "retrying"))
    emit_numbers(db, "e", 5, 6)
    exceed_limit(db)
    wait_for_scheduler_steps(db)
    assert slots(db) == []
    assert cluster.log(start).count(GAVE_UP) == 1

    receiver.rule = None
    db.execute("SELECT pg_terminate_backend(relay_pid) FROM outbox.status")
    assert received(db, receiver) == [1, 2, 3, 4, 5, 6]
    assert slots(db) == [db.status("s")["slot_name"]]


@pytest.mark.smoke
@pytest.mark.parametrize("cause", ["paused", "stopped", "disabled"])
def test_a_stream_that_does_not_run_gives_up_its_slot(cluster, db, folder, cause):
    stream = FileStream(db, folder).start()
    role = stream.hand_over("e_outbox")
    halt, go_on = {
        "paused": (stream.pause, stream.resume),
        "stopped": (lambda: call(db, "revoke_sink", "s", role), lambda: call(db, "grant_sink", "s", role)),
        "disabled": (
            lambda: cluster.reload({"outbox.enabled": "off"}),
            lambda: cluster.reload({"outbox.enabled": "on"}),
        ),
    }[cause]
    halt()
    try:
        wait_until(lambda: stream.status()["relay_pid"] is None)
        # It holds the horizon back, which must not make the catch-up with the new slot repeat the first.
        straggler = db.connect()
        straggler.execute("BEGIN; SELECT pg_current_xact_id()")
        emit_numbers(db, "e", 1, 3)
        wait_until_given_up(db)
        emit_numbers(db, "e", 4, 5)
    finally:
        go_on()
    wait_until(lambda: len(stream.written()) == 5)
    emit_numbers(straggler, "e", 6, 6)
    straggler.execute("COMMIT")
    assert stream.numbers() == [1, 2, 3, 4, 5, 6]


def test_a_blocked_stream_gives_up_its_slot_and_is_blocked_by_the_same_event(db, receiver):
    stream_to(db, receiver)
    db.wait_for_delivery("s")
    receiver.rule = lambda request: Reply(400) if 1 in numbers(request.json()) else None
    emit_numbers(db, "e", 1, 3)
    blocking = db.wait_for_state("s", "blocked")["blocked_event_id"]
    wait_until_given_up(db)
    assert db.wait_for_state("s", "blocked")["blocked_event_id"] == blocking
    call(db, "skip_event", "s", blocking)
    db.wait_for_delivery("s")
    assert received(db, receiver) == [2, 3]
    assert db.column("SELECT id FROM outbox.dead_letters") == [blocking]


def test_a_catch_up_under_way_goes_on_where_it_was(db, receiver):
    emit_numbers(db, "e", 1, 3000, keys=1000)
    receiver.rule = lambda _: Reply(503) if len(receiver.accepted) >= 1 else None
    stream_to(db, receiver, options={"batch_size": 1000})
    db.wait_for_state("s", "retrying")
    emit_numbers(db, "e", 3001, 3002)
    wait_until_given_up(db)
    emit_numbers(db, "e", 3003, 3003)
    assert sorted(received(db, receiver)) == list(range(1, 3004))


@pytest.mark.parametrize("request_", ["replay", "redrive"])
def test_resending_to_a_sink_that_is_down_keeps_no_wal(db, receiver, request_):
    stream_to(db, receiver, on_error="dead_letter")
    db.wait_for_delivery("s")
    receiver.rule = Reply(400) if request_ == "redrive" else None
    emit_numbers(db, "e", 1, 1)
    db.wait_for_delivery("s")
    wait_until(
        lambda: db.value("SELECT horizon > outbox._full_xid(e.xmin) FROM outbox._progress, e_outbox e")
    )
    receiver.rule = Reply(503)
    call(db, request_, "s", **({"since": "-infinity"} if request_ == "replay" else {}))
    db.wait_for_state("s", "retrying")
    wait_until_given_up(db)
    db.wait_for_state("s", "retrying")
    assert slots(db) == []
    assert received(db, receiver) == ([1, 1] if request_ == "replay" else [1])
    assert db.value("SELECT count(*) FROM outbox.dead_letters") == 0


def test_a_long_transaction_costs_no_slot(cluster, db, folder):
    start = len(cluster.log())
    stream = FileStream(db, folder).start()
    straggler = db.connect()
    straggler.execute("BEGIN")
    emit_numbers(straggler, "e", 1, 1)
    exceed_limit(db)
    wait_for_scheduler_steps(db)
    assert stream.status()["retained_wal_bytes"] > 2 * 2**20
    straggler.execute("COMMIT")
    assert stream.numbers() == [1]
    assert GAVE_UP not in cluster.log(start)


@pytest.mark.parametrize("reason", ["on_slot_loss", "mutable table", "mutable table that it may not read"])
def test_a_stream_that_needs_its_wal_keeps_it_and_is_reported(db, folder, reason):
    db.execute("CREATE TABLE own (id serial PRIMARY KEY, payload jsonb)")
    call(db, "register_table", "own", "own", append_only=reason == "on_slot_loss")
    options = {"on_slot_loss": "stop"} if reason == "on_slot_loss" else {}
    stream = FileStream(db, folder, options=options).start()
    role = stream.hand_over("e_outbox, own")
    stream.pause()
    db.execute("""INSERT INTO own (payload) VALUES ('{"n": 1}')""")
    if reason != "on_slot_loss":
        db.execute("DELETE FROM own")
    if "may not read" in reason:
        db.execute(f"REVOKE SELECT ON own FROM {role}")
    assert "wal_over_limit" not in problems(db)
    exceed_limit(db)
    wait_for_scheduler_steps(db)
    assert {"wal_over_limit", "unbounded_wal"} <= set(problems(db))
    assert slots(db) == [stream.status()["slot_name"]]

    db.execute(f"GRANT SELECT ON own TO {role}")
    stream.resume()
    assert set(stream.numbers()) == {1}
    assert "wal_over_limit" not in problems(db)


def test_a_table_that_needs_the_wal_gets_its_stream_a_slot_again(db, receiver):
    stream_to(db, receiver)
    db.wait_for_delivery("s")
    assert "unbounded_wal" not in problems(db)
    receiver.rule = Reply(503)
    emit_numbers(db, "e", 1, 1)
    wait_until_given_up(db)
    db.wait_for_state("s", "retrying")

    db.execute("CREATE TABLE own (id serial PRIMARY KEY, payload jsonb)")
    call(db, "register_table", "own", "own")
    wait_until(lambda: db.value("SELECT slot_is_ready FROM outbox._stream_states"))
    db.execute("""INSERT INTO own (payload) VALUES ('{"n": 2}'); DELETE FROM own""")
    assert list(dict.fromkeys(received(db, receiver))) == [1, 2]


def test_an_outbox_that_comes_while_a_paused_stream_has_no_slot_keeps_its_place(db, folder):
    stream = FileStream(db, folder).start()
    stream.pause()
    emit_numbers(db, "e", 1, 1)
    wait_until_given_up(db)
    call(db, "create_event_type", "f")
    emit_numbers(db, "f", 2, 2)
    emit_numbers(db, "e", 3, 3)
    stream.resume()
    assert stream.numbers() == [1, 2, 3]
