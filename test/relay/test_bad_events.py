"""Outages, filters, and the ways out for an event that cannot be sent."""

import json

import psycopg
import pytest

from harness.races import held_at
from harness.streams import FileStream, call, emit_numbers, numbers
from harness.waiting import wait_until
from harness.web import SILENCE, Receiver, Reply


@pytest.fixture
def db(db):
    db.execute("CREATE TABLE own (id serial, key text DEFAULT 'k', payload text)")
    call(db, "register_table", "own", "own", key_column="key")
    return db


@pytest.fixture
def receiver():
    """Rejects every event whose payload says "bad"."""
    with Receiver() as server:
        server.rule = lambda request: Reply(422, request.body) if b"bad" in request.body else None
        yield server


def insert(db, *payloads, table="own"):
    """A number n stands for {"n": n}."""
    texts = [json.dumps({"n": each}) if isinstance(each, int) else each for each in payloads]
    db.execute(f"INSERT INTO {table} (payload) SELECT unnest(%s::text[])", [texts])


def stream_to(db, receiver, **settings):
    call(db, "create_sink", "hook", "http", {"url": receiver.url + "/{topic}"})
    call(db, "create_stream", "s", "hook", ["*"], **settings)


def accepted(receiver, topic="own"):
    return [request.json() for request in receiver.accepted if request.path == f"/{topic}"]


@pytest.mark.smoke
@pytest.mark.parametrize("bad", ['"bad secret"', "not json secret"])
@pytest.mark.parametrize("from_wal", [True, False])
def test_a_bad_event_blocks_until_it_is_skipped(cluster, db, receiver, bad, from_wal):
    log_start = len(cluster.log())
    if from_wal:
        stream_to(db, receiver)
        db.wait_for_delivery("s")
    insert(db, 1, bad, 3)
    if not from_wal:
        stream_to(db, receiver)

    status = db.wait_for_state("s", "blocked")
    assert status["blocked_event_id"] == "2"
    assert "secret" not in status["last_error"] + cluster.log(log_start)
    wait_until(lambda: numbers(accepted(receiver)) == [1])
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match='not blocked by event "3"'):
        call(db, "skip_event", "s", "3")

    call(db, "skip_event", "s", "2")
    db.wait_for_delivery("s")
    assert numbers(accepted(receiver)) == [1, 3]
    assert db.rows("SELECT id, payload, error FROM outbox.dead_letters") == [("2", bad, status["last_error"])]
    status = db.status("s")
    assert (status["state"], status["blocked_event_id"], status["dead_lettered"]) == ("streaming", None, 1)
    assert cluster.log(log_start).count('"s" is blocked by event') == 1
    assert "cannot run" not in cluster.log(log_start)


def test_a_blocked_stream_goes_on_once_the_sink_relents(db, receiver):
    stream_to(db, receiver)
    insert(db, '"bad"', 2)
    db.wait_for_state("s", "blocked")
    receiver.rule = None
    db.wait_for_delivery("s")
    assert [event["data"] for event in accepted(receiver)] == ["bad", {"n": 2}]
    assert db.status("s")["state"] == "streaming"


def test_a_new_policy_applies_to_the_blocking_event(db, receiver):
    stream_to(db, receiver)
    insert(db, 1, '"bad"', "worse", 4)
    db.wait_for_state("s", "blocked")
    call(db, "alter_stream", "s", on_error="skip")
    db.wait_for_delivery("s")
    assert numbers(accepted(receiver)) == [1, 4]
    assert (db.status("s")["skipped"], db.value("SELECT count(*) FROM outbox.dead_letters")) == (2, 0)


def test_an_outage_is_no_bad_event_and_is_logged_once(cluster, db, receiver, folder):
    log_start = len(cluster.log())
    receiver.rule = Reply(503)
    stream_to(db, receiver, on_error="dead_letter")
    other = FileStream(db, folder, name="other")
    insert(db, 1, 2)
    assert "503" in db.wait_for_state("s", "retrying")["last_error"]
    wait_until(lambda: len(receiver.requests) >= 4)
    assert other.numbers() == [1, 2]
    assert db.status("s")["lag"].total_seconds() > 0

    receiver.rule = None
    db.wait_for_delivery("s")
    assert numbers(accepted(receiver)) == [1, 2]
    status = db.wait_for_state("s", "streaming")
    assert (status["dead_lettered"], status["last_error"], status["lag"].total_seconds()) == (0, None, 0)
    assert cluster.log(log_start).count("is retrying") == 1


def test_the_slot_never_passes_an_unanswered_event(db, receiver):
    receiver.rule = lambda request: SILENCE if request.json()["id"] == "1" else None
    stream_to(db, receiver)
    db.wait_for_delivery("s")
    db.execute("""INSERT INTO own (key, payload) VALUES ('a', '{"n": 1}')""")
    first_commit = db.value("SELECT pg_current_wal_lsn()")
    wait_until(lambda: receiver.requests)
    db.execute("""INSERT INTO own (key, payload) VALUES ('b', '{"n": 2}'); CREATE TABLE noise ()""")
    wait_until(lambda: db.status("s")["delivered"] == 1)
    query = "SELECT confirmed_flush_lsn < %s FROM pg_replication_slots WHERE database = current_database()"
    assert db.value(query, [first_commit])

    receiver.rule = None
    db.execute("SELECT pg_terminate_backend(relay_pid) FROM outbox.status")
    db.wait_for_delivery("s")
    assert numbers(accepted(receiver)) == [2, 1]


@pytest.mark.smoke
def test_dead_letters_are_kept_redriven_and_discarded(db, receiver):
    stream_to(db, receiver, on_error="dead_letter")
    db.wait_for_delivery("s")
    insert(db, 1, '"bad 2"', "not json", '"bad 4"', 5)
    db.wait_for_delivery("s")
    assert numbers(accepted(receiver)) == [1, 5]
    letters = {row["id"]: row for row in db.dicts("SELECT * FROM outbox.dead_letters")}
    assert {id: row["payload"] for id, row in letters.items()} == {
        "2": '"bad 2"',
        "3": "not json",
        "4": '"bad 4"',
    }
    assert "bad 2" in letters["2"]["detail"]
    assert "bad 2" not in letters["2"]["error"]

    assert call(db, "redrive", "s") == 3
    db.wait_for_delivery("s")
    assert db.rows("SELECT attempts, redriving FROM outbox.dead_letters") == [(2, False)] * 3

    call(db, "redrive", "s", "3", {"n": 3})
    db.wait_for_delivery("s")
    last = accepted(receiver)[-1]
    assert (last["id"], last["data"], last["partitionkey"]) == ("3", {"n": 3}, "k")
    assert last["sequence"] == letters["3"]["sequence"]

    assert call(db, "discard_dead_letters", "s", "4") == 1
    with pytest.raises(psycopg.errors.ObjectInUse, match="has dead letters"):
        call(db, "drop_stream", "s")
    receiver.rule = None
    call(db, "alter_stream", "s", topic="elsewhere")
    call(db, "redrive", "s")
    db.wait_for_delivery("s")
    assert [event["data"] for event in accepted(receiver, "elsewhere")] == ["bad 2"]
    call(db, "drop_stream", "s")


def test_a_dead_letter_is_stored_before_the_slot_passes_it(db, folder):
    stream = FileStream(db, folder, on_error="dead_letter").start()
    query = "SELECT confirmed_flush_lsn < %s FROM pg_replication_slots WHERE database = current_database()"
    with held_at(db, "dead-letters-unstored") as point:
        insert(db, "not json", 2)
        commit = db.value("SELECT pg_current_wal_lsn()")
        point.wait()
        assert db.value(query, [commit])
    assert stream.numbers() == [2]
    assert db.column("SELECT id FROM outbox.dead_letters") == ["1"]


def test_bad_events_of_a_transaction_larger_than_the_window(db, folder):
    stream = FileStream(db, folder, on_error="dead_letter").start()
    db.execute("""
        INSERT INTO own (payload) SELECT CASE n % 100 WHEN 0 THEN 'bad' ELSE format('{"n": %s}', n) END
        FROM generate_series(1, 70000) n""")
    assert stream.numbers() == [n for n in range(1, 70001) if n % 100]
    assert db.column("SELECT id::int FROM outbox.dead_letters") == list(range(100, 70001, 100))


def test_dead_letter_topic_gets_the_event_or_else_a_notice(db, receiver):
    receiver.rule = lambda request: Reply(422) if request.path == "/own" else None
    stream_to(db, receiver, on_error="dead_letter", options={"dead_letter_topic": "{event_type}.failed"})
    insert(db, 1, "not json")
    db.wait_for_delivery("s")
    forwarded = {event["id"]: event["data"] for event in accepted(receiver, "own.failed")}
    error = db.value("SELECT error FROM outbox.dead_letters WHERE id = '2'")
    assert forwarded == {"1": {"n": 1}, "2": {"stream": "s", "id": "2", "event_type": "own", "error": error}}
    assert (db.status("s")["delivered"], db.status("s")["dead_lettered"]) == (0, 2)


def test_tables_override_the_stream_also_after_a_rename(db, folder):
    db.execute("CREATE TABLE lax (LIKE own INCLUDING ALL)")
    call(db, "register_table", "lax", "lax")
    options = {"tables": {"lax": {"on_error": "skip"}}, "tables.public.lax.filter": "$.payload.n > 10"}
    stream = FileStream(
        db, folder, filter="$.payload.n < 10", on_error="dead_letter", options=options
    ).start()
    db.execute("ALTER TABLE lax RENAME TO loose")
    insert(db, 1, 11, "kept")
    insert(db, 2, 12, "dropped", table="loose")
    assert stream.numbers() == [1, 12]
    assert db.column("SELECT payload FROM outbox.dead_letters") == ["kept"]
    assert (stream.status()["filtered"], stream.status()["skipped"]) == (2, 1)
    assert db.value("SELECT options FROM outbox.streams") == {
        "tables": {"public.loose": {"on_error": "skip", "filter": "$.payload.n > 10"}}
    }


def test_a_filter_sees_the_whole_event(db, folder):
    call(db, "create_event_type", "e")
    with db.connection.transaction():
        id = call(db, "emit", "e", {"n": 1}, key="k", headers={"h": "v"})
        emit_numbers(db, "e", 2, 2)
        transaction = db.value("SELECT pg_current_xact_id()::text")
    condition = (
        f'$.id == "{id}" && $.type == "e" && $.key == "k" && $.op == "create" && $.headers.h == "v"'
        f' && $.source.schema == "public" && $.source.table == "e_outbox" && $.source.txId == {transaction}'
        " && $.source.lsn > 0"
    )
    assert FileStream(db, folder, filter=condition).numbers() == [1]


def test_a_filter_that_cannot_be_evaluated_drops_nothing(db, folder):
    stream = FileStream(db, folder, filter="$.payload.n > 1", on_error="dead_letter").start()
    insert(db, '{"n": "secret"}', '{"n": "secret\\u0000"}', "{}", 4, '{"n": 5, "unread": "\\u0000"}')
    assert stream.numbers() == [4, 5]
    assert db.column("SELECT id FROM outbox.dead_letters WHERE error !~ 'secret'") == ["1", "2"]
    assert stream.status()["filtered"] == 1


def test_a_filter_reads_a_string_with_a_zero_character(db, folder):
    stream = FileStream(
        db, folder, filter='$.payload.s starts with "a" && $.payload.s != "a"', on_error="skip"
    )
    insert(db, '{"n": 1, "s": "a\\u0000"}', '{"n": 2, "s": "\\u0000a"}')
    assert [event["data"] for event in stream.events()] == [{"n": 1, "s": "a\0"}]


def test_a_filter_takes_a_zero_character_for_no_other(db, folder):
    condition = '$.payload.s == "a\\u0001"'
    equal = FileStream(db, folder, name="equal", filter=condition)
    like = FileStream(db, folder, name="like", filter='$.payload.s like_regex "^a.$"', on_error="dead_letter")
    insert(db, '{"n": 1, "s": "a\\u0000"}', '{"n": 2, "s": "a\\u0001"}')
    assert equal.numbers() == like.numbers() == [2]
    assert db.column("SELECT error ~ 'U[+]0000' FROM outbox.dead_letters") == [True]


def test_events_past_the_limits_or_without_an_id_are_kept_whole(db, folder):
    db.execute("CREATE TABLE deep (id int, payload jsonb)")
    call(db, "register_table", "deep", "deep")
    stream = FileStream(db, folder, on_error="dead_letter").start()
    nested = "[" * 1001 + "]" * 1001
    db.execute("INSERT INTO deep VALUES (1, %s), (NULL, '7')", [nested])
    db.execute("INSERT INTO own (payload) VALUES (to_json(repeat('x', 64 * 1024 * 1024)))")
    assert stream.events() == []
    assert db.column("SELECT length(payload) FROM outbox.dead_letters") == [2002, 1, 64 * 1024 * 1024 + 2]


def test_text_that_is_not_valid_in_its_encoding(cluster, folder):
    db = cluster.create_database(encoding="SQL_ASCII")
    try:
        db.execute("CREATE TABLE own (id serial, payload text)")
        call(db, "register_table", "own", "own")
        stream = FileStream(db, folder, on_error="dead_letter").start()
        db.execute(
            r"""INSERT INTO own (payload) VALUES (convert_from('\x22e922', 'SQL_ASCII')), ('{"n": 2}')"""
        )
        assert stream.numbers() == [2]
        assert db.value("SELECT convert_to(payload, 'SQL_ASCII') FROM outbox.dead_letters") == b'"\xe9"'
    finally:
        db.drop()


@pytest.mark.parametrize(
    ("remedy", "forwarded"),
    [
        ("""alter_stream('s', options => '{"dead_letter_topic": "right"}')""", 1),
        ("alter_stream('s', reset => '{dead_letter_topic}')", 0),
        ("discard_dead_letters('s')", 0),
    ],
)
def test_a_mistyped_dead_letter_topic_can_be_put_right(db, receiver, remedy, forwarded):
    refusals = {"/typo": Reply(404), "/own": Reply(422)}
    receiver.rule = lambda request: refusals.get(request.path) if b"bad" in request.body else None
    stream_to(db, receiver, on_error="dead_letter", options={"dead_letter_topic": "typo"})
    db.wait_for_delivery("s")
    insert(db, '"bad"')
    db.wait_for_state("s", "retrying")
    db.execute(f"SELECT outbox.{remedy}")
    insert(db, 2)
    db.wait_for_delivery("s")
    assert numbers(accepted(receiver)) == [2]
    assert len(accepted(receiver, "right")) == forwarded


def test_a_dead_letters_copy_does_not_shadow_its_redrive(db, receiver):
    db.execute("CREATE TABLE ids (id uuid DEFAULT gen_random_uuid(), payload text)")
    call(db, "register_table", "ids", "own")
    receiver.rule = lambda request: Reply(422) if b"bad" in request.body and request.path == "/own" else None
    stream_to(db, receiver, on_error="dead_letter", options={"dead_letter_topic": "dead"})
    call(db, "alter_sink", "hook", {"signing_secret": "whsec_" + "A" * 32})
    insert(db, '"bad"', table="ids")
    db.wait_for_delivery("s")
    event = db.value("SELECT id::text FROM ids")
    call(db, "redrive", "s", event, {"n": 1})
    wait_until(lambda: accepted(receiver))
    ids = {request.path: request.headers["webhook-id"] for request in receiver.accepted}
    assert ids["/own"] == event != ids["/dead"]
