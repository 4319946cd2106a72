"""What a stream comes to carry later: further event types, and an outbox that its owner may read again."""

import psycopg
import pytest

from harness.races import frozen, held_at
from harness.streams import FileStream, await_horizons, call, emit_numbers, numbers
from harness.waiting import wait_until
from harness.web import Reply


@pytest.fixture(scope="module")
def cluster(brisk_cluster):
    return brisk_cluster


@pytest.fixture
def db(db):
    db.execute("""
        CREATE TABLE mixed (id serial, kind text, k text DEFAULT 'k', at timestamptz DEFAULT now(),
                            payload jsonb) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF mixed FOR VALUES FROM (1) TO (100);
        SELECT outbox.register_table('mixed', type_column => 'kind', key_column => 'k', time_column => 'at',
                                     order_column => 'id', append_only => true, retention => '0')
    """)
    return db


@pytest.fixture
def stream(db, folder):
    """It carries type a, and its horizon has passed a row of type b with number 1. Number 0 blocks it."""
    stream = FileStream(db, folder, "{a}", filter="1 / $.payload.n > 0").start()
    put(db, "b", 1)
    await_horizons(db, "s", "mixed")
    return stream


def put(db, kind, number):
    db.execute(
        "INSERT INTO mixed (kind, payload) VALUES (%s, jsonb_build_object('n', %s::int))", [kind, number]
    )


def begin_scan_of_added_types(stream):
    """Leaves the paused stream with a scan that has its boundary, and has sent nothing."""
    with held_at(stream.db, "scan-begun") as point:
        stream.resume()
        point.wait()
        stream.pause()
    assert stream.db.value("SELECT bool_or(has_begun) FROM outbox._scans WHERE reason = 'added_types'")


def test_a_relay_leaves_the_catch_up_of_newer_settings_to_its_successor(db, folder):
    call(db, "create_event_type", "later")
    emit_numbers(db, "later", 1, 3)
    db.execute("""CREATE TABLE t (id int, payload jsonb); INSERT INTO t VALUES (1, '{"n": 0}')""")
    stream = FileStream(db, folder, "{t}").start()
    # A scheduler that is not busy would end the relay first.
    with frozen(db, "scheduler"):
        with held_at(db, "scan-chosen") as point:
            call(db, "register_table", "t")
            relay = point.wait()
            call(db, "alter_stream", "s", event_types="{t,later}")
        wait_until(lambda: not db.value("SELECT count(*) FROM pg_stat_activity WHERE pid = %s", [relay]))
    assert sorted(stream.numbers()) == [0, 1, 2, 3]


@pytest.mark.smoke
def test_a_recovery_does_not_overtake_an_added_types_older_rows(db, stream):
    stream.drop_slot()
    put(db, "b", 2)
    call(db, "alter_stream", "s", event_types="{a,b}")
    stream.resume()
    assert stream.numbers() == [1, 2]


def test_a_recovery_waits_for_a_scan_of_added_types_that_has_begun(db, stream):
    stream.pause()
    call(db, "alter_stream", "s", event_types="{a,b}")
    begin_scan_of_added_types(stream)
    stream.drop_slot()
    put(db, "b", 2)
    stream.resume()
    assert stream.numbers() == [1, 2]


def test_a_type_added_before_the_first_catch_up_is_sent_once(db, folder):
    put(db, "a", 1)
    put(db, "b", 2)
    db.execute("BEGIN")
    stream = FileStream(db, folder, "{a}")
    call(db, "alter_stream", "s", event_types="{a,b}")
    db.execute("COMMIT")
    assert stream.numbers() == [1, 2]


def test_types_added_twice_in_a_row_repeat_nothing(db, stream):
    stream.pause()
    put(db, "b", 2)
    put(db, "c", 3)
    call(db, "alter_stream", "s", event_types="{a,b}")
    call(db, "alter_stream", "s", event_types="{a,b,c}")
    stream.resume()
    assert stream.numbers() == [1, 2, 3]


def add_partition(db):
    db.execute("CREATE TABLE late PARTITION OF mixed DEFAULT; SELECT setval('mixed_id_seq', 100)")


def test_a_type_added_during_the_scan_of_another_keeps_its_order(db, stream):
    for kind, number in [("c", 2), ("b", 3), ("b", 0), ("c", 4)]:
        put(db, kind, number)
    await_horizons(db, "s", "mixed")
    call(db, "alter_stream", "s", event_types="{a,b}")
    db.wait_for_state("s", "blocked")
    call(db, "alter_stream", "s", event_types="{a,b,c}", on_error="skip")
    assert [number for number in stream.numbers() if number % 2 == 0] == [2, 4]


def test_a_new_partition_does_not_overtake_a_scan_of_added_types(db, stream):
    stream.drop_slot()
    call(db, "alter_stream", "s", event_types="{a,b}")
    add_partition(db)
    put(db, "b", 2)
    stream.resume()
    assert stream.numbers() == [1, 2]


def test_a_partition_that_leaves_during_a_scan_of_added_types_is_sent_from_the_wal(db, stream):
    put(db, "b", 0)
    await_horizons(db, "s", "mixed")
    add_partition(db)
    stream.start().pause()
    call(db, "alter_stream", "s", event_types="{a,b}")
    put(db, "b", 2)
    stream.resume()
    bad = db.wait_for_state("s", "blocked")["blocked_event_id"]
    db.execute("SET outbox.allow_data_loss = on; TRUNCATE late; ALTER TABLE mixed DETACH PARTITION late")
    call(db, "skip_event", "s", bad)
    assert stream.numbers() == [1, 2]


def test_a_replay_does_not_overtake_a_scan_of_added_types_and_a_recovery(db, receiver):
    call(db, "create_sink", "s", "http", {"url": receiver.url})
    call(db, "create_stream", "s", "s", "{a}")
    db.wait_for_delivery("s")

    def pause():
        call(db, "pause_stream", "s")
        wait_until(lambda: db.status("s")["relay_pid"] is None)

    pause()
    put(db, "a", 1)
    put(db, "b", 11)
    since = db.value("SELECT clock_timestamp()::text")
    put(db, "a", 2)
    put(db, "b", 12)
    call(db, "replay", "s", since)
    call(db, "alter_stream", "s", event_types="{a,b}")
    receiver.rule = lambda _: Reply(503)
    call(db, "resume_stream", "s")
    db.wait_for_state("s", "retrying")
    pause()
    db.execute("SELECT pg_drop_replication_slot(slot_name) FROM outbox.status")
    receiver.rule = None
    call(db, "resume_stream", "s")
    db.wait_for_delivery("s")
    sent = numbers([request.json() for request in receiver.accepted])
    assert sent.index(1) < sent.index(2) and sent.index(11) < sent.index(12)


def test_an_added_types_rows_count_as_undelivered(db, stream):
    db.execute("BEGIN")
    call(db, "alter_stream", "s", event_types="{a,b}")
    with pytest.raises(psycopg.errors.ObjectInUse):
        db.execute("DROP TABLE mixed")
    db.execute("ROLLBACK")
    stream.pause()
    call(db, "alter_stream", "s", event_types="{a,b}")
    for table in ("mixed", "early"):
        with pytest.raises(psycopg.errors.ObjectInUse):
            db.execute(f"DROP TABLE {table}")


def test_a_type_added_without_access_is_sent_when_that_returns(db, stream):
    role = stream.hand_over("mixed")
    db.execute(f"REVOKE SELECT ON mixed FROM {role}")
    call(db, "alter_stream", "s", event_types="{a,b}")
    put(db, "b", 2)
    assert stream.numbers() == []
    # The waiting replay is no reason to keep another table.
    db.execute(f"CREATE TABLE other (id int PRIMARY KEY); GRANT SELECT ON other TO {role}")
    call(db, "register_cdc", "other", "a")
    stream.start()
    db.execute("DROP TABLE other")
    db.execute(f"GRANT SELECT ON mixed TO {role}")
    assert stream.numbers() == [1, 2]


def add_readable_outbox(db):
    """Its row, which no stream sends, gives it a catch-up."""
    db.execute("CREATE TABLE other (id int, kind text, payload jsonb); GRANT SELECT ON other TO PUBLIC")
    db.execute("INSERT INTO other VALUES (1, 'unwanted', '{}')")
    call(db, "register_table", "other", type_column="kind", append_only=True)


def resume_and_grant_while_planning(stream, role):
    """Access returns after the relay has read its requests, and before it acts on them."""
    with held_at(stream.db, "requests-read") as point:
        stream.resume()
        point.wait()
        stream.db.execute(f"GRANT SELECT ON mixed TO {role}")


@pytest.mark.parametrize("has_begun_elsewhere", [False, True])
def test_added_types_wait_for_access_that_just_returned(db, stream, has_begun_elsewhere):
    add_readable_outbox(db)
    role = stream.hand_over("mixed")
    stream.pause()
    db.execute(f"REVOKE SELECT ON mixed FROM {role}")
    call(db, "alter_stream", "s", event_types="{a,b}")
    put(db, "b", 2)
    if has_begun_elsewhere:
        begin_scan_of_added_types(stream)
    resume_and_grant_while_planning(stream, role)
    assert stream.numbers() == [1, 2]


def test_a_replay_waits_for_the_catch_up_of_access_that_just_returned(db, stream):
    role = stream.hand_over("mixed")
    stream.pause()
    put(db, "a", 2)
    since = db.value("SELECT clock_timestamp()::text")
    put(db, "a", 3)
    call(db, "replay", "s", since)
    db.execute(f"REVOKE SELECT ON mixed FROM {role}")
    resume_and_grant_while_planning(stream, role)
    assert stream.numbers() == [2, 3, 3]


def test_a_catch_up_waits_for_a_begun_scan_whose_access_just_returned(db, stream):
    role = stream.hand_over("mixed")
    stream.pause()
    call(db, "alter_stream", "s", event_types="{a,b}")
    begin_scan_of_added_types(stream)
    db.execute(f"REVOKE SELECT ON mixed FROM {role}")
    put(db, "b", 2)
    add_readable_outbox(db)
    resume_and_grant_while_planning(stream, role)
    assert stream.numbers() == [1, 2]


def test_the_backlog_does_not_overtake_a_scan_of_added_types_whose_access_just_went(db, stream):
    role = stream.hand_over("mixed")
    with held_at(db, "requests-read") as point:
        # Pausing would put a change of settings before the backlog, and the next relay would reload there.
        with frozen(db, "relay") as former:
            put(db, "b", 2)
            call(db, "alter_stream", "s", event_types="{a,b}")
            db.execute("SELECT pg_terminate_backend(%s)", [former])
        assert point.wait() != former
        db.execute(f"REVOKE SELECT ON mixed FROM {role}")
    stream.start()
    db.execute(f"GRANT SELECT ON mixed TO {role}")
    assert stream.numbers() == [1, 2]


def test_a_partition_made_as_a_scan_of_added_types_begins_repeats_no_row(db, stream):
    stream.pause()
    call(db, "alter_stream", "s", event_types="{a,b}")
    with db.connect() as migration:
        migration.execute("BEGIN; CREATE TABLE late PARTITION OF mixed FOR VALUES FROM (100) TO (200)")
        begin_scan_of_added_types(stream)
        migration.execute("COMMIT")
    db.execute("""INSERT INTO mixed (id, kind, payload) VALUES (100, 'b', '{"n": 2}')""")
    stream.resume()
    assert stream.numbers() == [1, 2]


def test_a_partition_made_before_the_boundary_is_part_of_the_scan(db, stream):
    db.execute("CREATE TABLE last PARTITION OF mixed FOR VALUES FROM (300) TO (400)")
    with held_at(db, "scan-chosen") as point:
        call(db, "alter_stream", "s", event_types="{a,b}")
        point.wait()
        add_partition(db)
        put(db, "b", 2)
        db.execute("""INSERT INTO mixed (id, kind, payload) VALUES (300, 'b', '{"n": 3}')""")
    assert stream.numbers() == [1, 2, 3]


def test_a_partition_that_was_away_when_a_type_was_added_sends_it(db, stream):
    add_partition(db)
    put(db, "b", 2)
    await_horizons(db, "s", "mixed")
    stream.pause()
    db.execute("ALTER TABLE mixed DETACH PARTITION late")
    call(db, "alter_stream", "s", event_types="{a,b}")
    begin_scan_of_added_types(stream)
    db.execute("ALTER TABLE mixed ATTACH PARTITION late DEFAULT")
    stream.resume()
    assert stream.numbers() == [1, 2]


@pytest.mark.parametrize("start", ["initial", "latest"])
def test_a_partition_made_without_access_is_kept_and_sent(db, folder, start):
    db.execute("""
        CREATE TABLE parts (id int, at timestamptz DEFAULT now(), payload jsonb) PARTITION BY LIST (id);
        SELECT outbox.register_table('parts', time_column => 'at', append_only => true, retention => '0')
    """)
    stream = FileStream(db, folder, "{parts}", start=start)
    FileStream(db, folder, "{parts}", name="other").start()
    role = stream.hand_over("parts")
    db.execute(f"REVOKE SELECT ON parts FROM {role}")
    db.execute("CREATE TABLE part PARTITION OF parts DEFAULT")
    db.execute("""INSERT INTO parts (id, payload) VALUES (1, '{"n": 1}')""")
    await_horizons(db, "other", "parts")
    assert not db.value("SELECT deleted FROM outbox._purge('part'::regclass, NULL)")
    db.execute(f"GRANT SELECT ON parts TO {role}")
    assert stream.numbers() == [1]


def test_an_unreadable_outbox_without_rows_does_not_keep_a_stream(db, folder):
    db.execute("CREATE TABLE other (id int, payload jsonb); GRANT SELECT ON other TO PUBLIC")
    call(db, "register_table", "other")
    stream = FileStream(db, folder)
    db.execute(f"REVOKE SELECT ON mixed FROM {stream.hand_over('mixed')}")
    stream.start()
    call(db, "drop_stream", "s")
    assert db.rows("TABLE outbox.streams") == []


def test_an_outbox_made_during_a_repeated_catch_up_keeps_its_place_in_a_keys_order(db, folder):
    call(db, "create_event_type", "old")
    emit_numbers(db, "old", 1, 1)
    emit_numbers(db, "old", 0, 0)
    stream = FileStream(db, folder, filter="1 / $.payload.n > 0")
    db.wait_for_state("s", "blocked")
    wait_until(stream.written)
    stream.drop_slot()
    stream.resume()
    wait_until(lambda: stream.status()["retained_wal_bytes"] is not None)
    bad = db.wait_for_state("s", "blocked")["blocked_event_id"]
    assert db.column(
        "SELECT has_begun FROM outbox._scans WHERE member = 'old_outbox'::regclass ORDER BY 1"
    ) == [False, True]
    call(db, "create_event_type", "new")
    emit_numbers(db, "new", 2, 2)
    emit_numbers(db, "old", 3, 3)
    call(db, "skip_event", "s", bad)
    assert list(dict.fromkeys(stream.numbers())) == [1, 2, 3]


@pytest.mark.parametrize(("append_only", "sent"), [(True, [2]), (False, [1, 2])])
def test_a_backlog_may_hold_earlier_changes_of_an_added_table(db, folder, append_only, sent):
    stream = FileStream(db, folder, "{*}", start="latest")
    role = stream.hand_over("mixed")
    db.execute("CREATE TABLE plain (id serial, payload jsonb)")
    call(db, "register_table", "plain", "plain", append_only=append_only)
    stream.pause()
    db.execute("""INSERT INTO plain (payload) VALUES ('{"n": 1}')""")
    db.execute(f"GRANT SELECT ON plain TO {role}")
    db.execute("""INSERT INTO plain (payload) VALUES ('{"n": 2}')""")
    stream.resume()
    assert sorted(set(stream.numbers())) == sent
