"""Who may stream what, and who may see it."""

import psycopg
import pytest

from harness import machine
from harness.races import frozen, held_at, worker_pid
from harness.streams import call, emit_numbers, numbers
from harness.waiting import wait_until


@pytest.fixture
def path(folder):
    return folder / "events.jsonl"


@pytest.fixture
def alice(db, path):
    """An admin with a sink, who may read the outbox of "open" but not that of "private"."""
    db.execute("CREATE ROLE alice LOGIN; CREATE ROLE bob LOGIN; CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    call(db, "create_sink", "bus", "file", {"path": str(path)})
    for event_type in ("open", "private"):
        call(db, "create_event_type", event_type)
    db.execute("GRANT SELECT ON open_outbox TO alice")
    for role in ("alice", "bob"):
        call(db, "grant_admin", role)
    call(db, "grant_sink", "bus", "alice")
    return db.connect("alice")


def delivered(db, path):
    db.wait_for_delivery("s")
    return numbers(machine.json_lines(path))


def denied(session, function, *args, **named):
    with pytest.raises(psycopg.errors.InsufficientPrivilege) as refusal:
        call(session, function, *args, **named)
    return refusal.value.diag.message_primary


@pytest.mark.smoke
def test_a_stream_carries_only_what_its_owner_may_read(db, alice, path):
    emit_numbers(db, "private", -1, -1)
    emit_numbers(db, "open", 1, 1)
    call(alice, "create_stream", "s", "bus", ["*"])
    assert "private_outbox" in alice.notices[-1]
    assert delivered(alice, path) == [1]
    emit_numbers(db, "private", -2, -2)
    emit_numbers(db, "open", 2, 2)
    call(alice, "replay", "s", "-infinity")
    assert set(delivered(alice, path)) == {1, 2}


def test_a_dropped_outbox_does_not_leak_from_the_backlog(db, alice, path):
    call(alice, "create_stream", "s", "bus", ["*"])
    alice.wait_for_delivery("s")
    call(alice, "pause_stream", "s")
    emit_numbers(db, "private", -1, -1)
    call(db, "drop_event_type", "private")
    call(alice, "resume_stream", "s")
    assert delivered(alice, path) == []


@pytest.mark.parametrize(
    ("take", "give_back"),
    [
        ("REVOKE SELECT ON private_outbox FROM readers", "GRANT SELECT ON private_outbox TO readers"),
        ("REVOKE readers FROM alice", "GRANT readers TO alice"),
        (
            "ALTER TABLE private_outbox ENABLE ROW LEVEL SECURITY",
            "ALTER TABLE private_outbox DISABLE ROW LEVEL SECURITY",
        ),
    ],
)
def test_access_that_is_taken_and_given_back_loses_nothing(db, alice, path, take, give_back):
    def outboxes():
        return db.value("SELECT cardinality(outboxes) FROM outbox.streams")

    db.execute("CREATE ROLE readers ROLE alice; GRANT SELECT ON private_outbox TO readers")
    call(alice, "create_stream", "s", "bus", ["*"], start="latest")
    alice.wait_for_delivery("s")
    db.execute(take)
    wait_until(lambda: outboxes() == 1)
    emit_numbers(db, "private", 1, 1)
    assert delivered(alice, path) == []
    db.execute(give_back)
    wait_until(lambda: outboxes() == 2)
    assert delivered(alice, path) == [1]


def test_sinks_are_for_superusers_and_their_grantees(db, alice, path):
    bob = db.connect("bob")
    assert "create a sink" in denied(alice, "create_sink", "mine", "file", {"path": str(path)})
    assert "alter a sink" in denied(alice, "alter_sink", "bus", {"path": str(path)})
    assert "drop a sink" in denied(alice, "drop_sink", "bus")
    assert "grant a sink" in denied(alice, "grant_sink", "bus", "bob")
    assert "may not stream" in denied(bob, "create_stream", "s", "bus", ["*"])
    assert alice.rows("SELECT name, options FROM outbox.sinks") == [("bus", None)]
    assert bob.rows("TABLE outbox.sinks") == []

    call(alice, "create_stream", "s", "bus", ["open"])
    alice.wait_for_delivery("s")
    call(db, "revoke_sink", "bus", "alice")
    emit_numbers(db, "open", 1, 1)
    assert "grant_sink" in db.wait_for_state("s", "stopped")["last_error"]
    wait_until(lambda: db.status("s")["relay_pid"] is None)
    assert machine.json_lines(path) == []
    call(db, "grant_sink", "bus", "alice")
    assert delivered(alice, path) == [1]


def test_only_the_owner_manages_a_stream(db, alice):
    bob, watcher = db.connect("bob"), db.connect("watcher")
    call(alice, "create_stream", "s", "bus", ["open"])
    call(db, "grant_sink", "bus", "bob")
    for function, *args in [
        ("create_stream", "s", "bus", ["open"]),
        ("alter_stream", "s"),
        ("pause_stream", "s"),
        ("resume_stream", "s"),
        ("drop_stream", "s"),
        ("skip_event", "s", "1"),
        ("redrive", "s"),
        ("discard_dead_letters", "s"),
        ("replay", "s", "-infinity"),
    ]:
        assert "must be owner" in denied(bob, function, *args)
        assert "may not manage" in denied(watcher, function, *args)
    assert "must be owner" in denied(bob, "wait_for_delivery", "s")
    assert "give stream" in denied(alice, "alter_stream", "s", owner="postgres")


def test_a_monitor_sees_status_but_no_payload(db, alice):
    bob, watcher = db.connect("bob"), db.connect("watcher")
    call(alice, "create_stream", "s", "bus", ["open"], filter='$.payload.n > "x"', on_error="dead_letter")
    emit_numbers(db, "open", 1, 1)
    watcher.wait_for_delivery("s")
    assert watcher.status("s")["dead_lettered"] == 1
    assert alice.column("SELECT payload::jsonb FROM outbox.dead_letters") == [{"n": 1}]
    assert watcher.rows("TABLE outbox.dead_letters") == []
    for view in ("status", "streams", "dead_letters", "_activity()"):
        assert bob.rows(f"SELECT * FROM outbox.{view}") == []


def test_catch_up_runs_none_of_a_table_owners_code(db, alice, path):
    db.execute("GRANT CREATE ON SCHEMA public TO alice")
    alice.execute("""
        CREATE TYPE mood AS ENUM ('fine');
        CREATE FUNCTION trap() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            IF current_user <> 'alice' THEN RAISE 'ran as %', current_user; END IF;
            RETURN 1;
        END $$;
        CREATE FUNCTION cast_mood(mood) RETURNS json LANGUAGE sql RETURN to_json(public.trap());
        CREATE CAST (mood AS json) WITH FUNCTION cast_mood;
        CREATE TABLE own (id int, n int, feeling mood);
        CREATE INDEX ON own ((id + trap()));
        INSERT INTO own VALUES (1, 1, 'fine')""")
    call(alice, "register_table", "own", "own", payload_column=None, order_column="id", append_only=True)
    call(alice, "create_stream", "s", "bus", ["own"])
    alice.wait_for_delivery("s")
    assert machine.json_lines(path)[0]["data"] == {"id": 1, "n": 1, "feeling": "fine"}
    call(alice, "pause_stream", "s")
    alice.execute("INSERT INTO own VALUES (2, 2, 'fine')")
    with pytest.raises(psycopg.errors.ObjectInUse, match="undelivered"):
        call(db, "drop_stream", "s")


def test_losing_access_to_events_that_only_the_wal_holds_stops_the_stream(db, alice, path):
    db.execute("CREATE TABLE own (id int, payload jsonb); GRANT SELECT ON own TO alice")
    call(db, "register_table", "own", "own")
    call(alice, "create_stream", "s", "bus", ["own"])
    alice.wait_for_delivery("s")
    db.execute("REVOKE SELECT ON own FROM alice")
    db.execute("""INSERT INTO own VALUES (1, '{"n": 1}'); DELETE FROM own""")
    assert "may no longer read outbox public.own" in db.wait_for_state("s", "stopped")["last_error"]
    db.execute("GRANT SELECT ON own TO alice")
    call(alice, "resume_stream", "s")
    # Once from the copy of the deleted row, and once from the WAL.
    assert delivered(alice, path) == [1, 1]


def test_access_that_goes_while_the_relay_reloads_costs_no_event_of_the_backlog(db, alice, path):
    db.execute("CREATE TABLE own (id int, payload jsonb); GRANT SELECT ON own TO alice")
    call(db, "register_table", "own", "own")
    call(alice, "create_stream", "s", "bus", ["own"])
    alice.wait_for_delivery("s")
    # A scheduler that is not busy would end the relay first.
    with frozen(db, "scheduler"):
        with held_at(db, "requests-unread") as point:
            call(db, "create_event_type", "causes_a_reload")
            point.wait()
            db.execute("""INSERT INTO own VALUES (1, '{"n": 1}'); DELETE FROM own""")
            db.execute("REVOKE SELECT ON own FROM alice")
        wait_until(lambda: worker_pid(db, "relay") is None)
    db.execute("GRANT SELECT ON own TO alice")
    call(alice, "resume_stream", "s")
    assert delivered(alice, path) == [1]


def test_a_grant_keeps_other_changes_out_until_they_can_see_its_access(db, alice):
    db.execute("CREATE TABLE own (id int, payload jsonb); GRANT SELECT ON own TO alice")
    call(db, "register_table", "own", "own")
    call(alice, "create_stream", "s", "bus", ["own"])
    alice.wait_for_delivery("s")
    db.execute("REVOKE SELECT ON own FROM alice")
    # No test can hold a commit before it invalidates caches. Such a lock is released only afterwards.
    locks = """SELECT mode FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'object'
               AND objid = 'outbox._configuration'::regclass"""
    with db.connect() as migration:
        migration.execute("BEGIN; GRANT SELECT ON own TO alice")
        assert migration.value(locks) == "ExclusiveLock"
        db.execute("SET lock_timeout = '20s'; ANALYZE outbox._configuration")
        migration.execute("COMMIT")
        assert migration.rows(locks) == []
