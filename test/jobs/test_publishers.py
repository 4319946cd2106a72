"""Publishers run each window once, whatever commits late, fails or crashes."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from psycopg.errors import InsufficientPrivilege, InvalidParameterValue

from harness import machine
from harness.cluster import Cluster
from harness.jobs import Gate, wait_for_row
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until

BOUNDS = "SELECT 'k' AS key, json_build_array($1, $2) AS payload"
TWO_ROWS = f"{BOUNDS} FROM generate_series(1, 2)"
START = "2020-01-01 00:00+00"
HOURS = [[f"2020-01-01T0{hour}:00:00+00:00", f"2020-01-01T0{hour + 1}:00:00+00:00"] for hour in range(3)]


@pytest.fixture(scope="module")
def cluster():
    with Cluster({"outbox.publisher_interval": "300ms"}) as brisk:
        yield brisk


def publish_hours(db, query=BOUNDS, name="p", **settings):
    call(db, "create_publisher", name, name, query, START, "1 hour", end_at="2020-01-01 03:00+00", **settings)


def payloads(db, name="p"):
    return db.column(f"SELECT payload FROM {name}_outbox ORDER BY seq")


def finished(db, name="p"):
    wait_for_row(db, "publishers", f"name = '{name}' AND state = 'done'")
    return payloads(db, name)


def stop_inside_second_window(db):
    """Return with the first window committed, and one of the second's two events added."""
    gate = Gate(db)
    call(db, "create_event_type", "p")
    db.execute("""
        CREATE FUNCTION halt() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM public.gate() WHERE NEW.payload ->> 0 LIKE '%T01%'; RETURN NULL; END $$;
        CREATE TRIGGER halt AFTER INSERT ON p_outbox FOR EACH ROW EXECUTE FUNCTION halt()""")
    publish_hours(db, TWO_ROWS)
    gate.wait_for_arrival()
    return gate


def twice(windows):
    return [window for window in windows for _ in range(2)]


@pytest.mark.smoke
def test_windows_catch_up_and_end_and_have_the_same_ids_when_run_again(db):
    call(db, "create_publisher", "p", "p", TWO_ROWS, START, "2 hours", end_at="2020-01-01 03:00+00")
    assert finished(db) == twice([[HOURS[0][0], HOURS[1][1]], HOURS[2]])
    runs = db.rows("SELECT window_end - window_start, rows, error, duration > '0' FROM outbox.publisher_runs")
    assert runs == [(timedelta(hours=2), 2, None, True), (timedelta(hours=1), 2, None, True)]

    ids = db.column("SELECT id FROM p_outbox ORDER BY seq")
    name_space = uuid.UUID("5d0c3f0e-6b1a-4f0b-9a53-0b7e1f6d8c42")
    assert ids[1] == uuid.uuid5(name_space, "p 1577836800.000000 1577844000.000000 2 key k")
    assert len(set(ids)) == 4
    assert db.column("SELECT id FROM outbox.preview_publisher('p', %s)", [START]) == ids[:2]
    call(db, "alter_publisher", "p", start_at=START)
    finished(db)
    assert db.column("SELECT id FROM p_outbox ORDER BY seq") == ids * 2


def test_days_and_months_follow_the_calendar_of_the_time_zone(db):
    for name, start, step, end in [
        ("days", "2020-03-28 02:30+01", "1 day", "2020-03-31 02:30+02"),
        ("months", "2020-01-31 00:00+01", "1 month", "2020-04-30 00:00+02"),
    ]:
        call(db, "create_publisher", name, name, BOUNDS, start, step, end_at=end, time_zone="Europe/Berlin")
    ends = {name: [end[5:] for _, end in finished(db, name)] for name in ["days", "months"]}
    assert ends == {
        "days": ["03-29T03:30:00+02:00", "03-30T02:30:00+02:00", "03-31T02:30:00+02:00"],
        "months": ["02-29T00:00:00+01:00", "03-31T00:00:00+02:00", "04-30T00:00:00+02:00"],
    }


def test_a_schedule_publishes_up_to_its_last_tick(db):
    tick = datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(hours=2)
    start = tick - timedelta(hours=25)
    for name, settings in {"cut": {}, "whole": {"whole_windows": True}, "one": {"catch_up": False}}.items():
        schedule = f"{tick.minute} {tick.hour} * * *"
        call(db, "create_publisher", name, name, BOUNDS, start, "10 hours", schedule, **settings)
    for name, hours in {"cut": [10, 20, 25], "whole": [10, 20], "one": [10]}.items():
        state = wait_for_row(db, "publishers", f"name = '{name}' AND next_run_at > now() + '1 hour'")
        assert state["next_run_at"] == tick + timedelta(days=1, seconds=1)
        ends = [datetime.fromisoformat(end) for _, end in payloads(db, name)]
        assert ends == [start + timedelta(hours=hour) for hour in hours]


def test_history_is_bounded(db):
    call(db, "create_publisher", "p", "p", BOUNDS, START, "1s", end_at="2020-01-01 00:08:25+00")
    windows = finished(db)
    assert len(windows) == 505
    assert all(earlier[1] == later[0] for earlier, later in pairwise(windows))
    assert db.rows("SELECT min(number), count(*) FROM outbox.publisher_runs") == [(6, 500)]


@pytest.fixture
def stamped(db):
    """A publisher that follows a table, owned by a role that cannot see other roles' sessions."""
    db.execute("""
        CREATE TABLE rows (n int, at timestamptz DEFAULT now());
        CREATE ROLE analyst LOGIN; GRANT SELECT ON rows TO analyst; GRANT CREATE ON SCHEMA public TO analyst;
        SELECT outbox.grant_admin('analyst')""")
    query = "SELECT n AS key, to_json(n) AS payload FROM rows WHERE at >= $1 AND at < $2 ORDER BY n"
    call(db.connect("analyst"), "create_publisher", "p", "p", query, "now", "1 hour")
    return db


@pytest.mark.parametrize("kind", ["open", "untracked", "prepared"])
def test_a_transaction_that_commits_late_is_not_missed(stamped, kind):
    db, late = stamped, stamped.connect()
    late.execute(f"SET track_activities = {kind != 'untracked'}")
    late.execute("BEGIN")
    began = late.value("SELECT now()")
    holder = f"the transaction of process {late.value('SELECT pg_backend_pid()')}"
    db.execute("INSERT INTO rows VALUES (2)")
    if kind == "prepared":
        late.execute("INSERT INTO rows VALUES (1); PREPARE TRANSACTION 'late'")
        holder = "prepared transaction " + db.value("SELECT transaction::text FROM pg_prepared_xacts")

    # Long enough for a publisher that did not wait to have passed it.
    state = wait_for_row(
        db, "publishers", f"waiting_for = '{holder}' AND next_run_at > '{began}'::timestamptz + '2s'"
    )
    assert state["published_until"] <= began
    if kind == "prepared":
        late.execute("COMMIT PREPARED 'late'")
    else:
        late.execute("INSERT INTO rows VALUES (1); COMMIT")
    wait_until(lambda: payloads(db) == [1, 2], explain=lambda: payloads(db))


def test_a_late_row_whose_time_is_rounded_down_is_not_missed(stamped):
    db, late = stamped, stamped.connect()
    wait_for_row(db, "publishers", "published_until > start_at + '1s'")
    late.execute("BEGIN")
    began = late.value("SELECT now()")
    wait_for_row(db, "publishers", f"waiting_for IS NOT NULL AND next_run_at > '{began}'::timestamptz + '2s'")
    late.execute("INSERT INTO rows VALUES (1, date_trunc('second', now())); COMMIT")
    db.execute("INSERT INTO rows VALUES (2)")
    wait_until(lambda: 2 in payloads(db))
    assert payloads(db) == [1, 2]


def test_local_times_are_not_read_as_utc(db):
    db.execute("""
        SET TimeZone = 'America/New_York';
        CREATE TABLE rows (n int, at timestamp DEFAULT '2020-01-01 00:30+00'::timestamptz);
        INSERT INTO rows VALUES (1); INSERT INTO rows VALUES (2, '2020-01-01 00:30')""")
    query = "SELECT n AS key, to_json(n) AS payload FROM rows WHERE at >= $1 AND at < $2"
    with pytest.raises(InvalidParameterValue, match="add time_zone => 'America/New_York'"):
        publish_hours(db, query)
    publish_hours(db, query, "local", time_zone="America/New_York")
    publish_hours(db, query.replace("$1", "$1 AT TIME ZONE 'UTC'").replace("$2", "$2 AT TIME ZONE 'UTC'"))
    assert (finished(db, "local"), finished(db)) == ([1], [2])
    with pytest.raises(InvalidParameterValue, match="as UTC"):
        call(db, "alter_publisher", "local", reset=["time_zone"])


def test_a_window_is_not_published_before_its_rows_are_written(db):
    db.execute("""
        CREATE TABLE rows (n int, at timestamp, day date);
        CREATE FUNCTION since(timestamp) RETURNS SETOF rows LANGUAGE sql AS 'TABLE public.rows'""")

    def publish(source, step="1 hour", **settings):
        query = f"SELECT n AS key, '1' AS payload FROM {source}"
        call(db, "create_publisher", "p", "p", query, "2999-01-01 00:00+00", step, replace=True, **settings)

    by_day = "rows WHERE day >= $1 AND day < $2"
    with pytest.raises(InvalidParameterValue, match="when its day begins"):
        publish(by_day)
    publish(by_day, "1 day", whole_windows=True)
    publish(by_day, schedule="@daily")
    publish("rows WHERE day::timestamptz >= $1")
    for early in ["day BETWEEN $1 AND $2", "day >= date_trunc('hour', $1) AND day < date_trunc('hour', $2)"]:
        with pytest.raises(InvalidParameterValue, match="when its day begins"):
            publish(f"rows WHERE {early}")
    publish("rows WHERE day >= date_trunc('day', $1) AND day < date_trunc('day', $2)")
    publish("rows WHERE day >= $1::date - interval '1 day' AND day < $2::date - interval '1 day'")
    publish("rows WHERE at >= $1 AT TIME ZONE 'UTC' AND at < $2 AT TIME ZONE 'UTC' AND day < $2")

    db.execute(f"CREATE ROLE app; ALTER ROLE app IN DATABASE {db.name} SET TimeZone = -5")
    for source in [
        "rows WHERE at >= $1",
        "rows WHERE day >= $1::date",
        "rows WHERE tsrange($1::timestamp, $2::timestamp) @> at",
        "rows, (SELECT $1 AS since) w WHERE at >= w.since",
        "since($1::timestamp)",
    ]:
        with pytest.raises(InvalidParameterValue, match="miss the rows of sessions"):
            publish(source)
        publish(source, time_zone="America/Bogota")


def test_json_that_jsonb_cannot_hold_is_published(db):
    publish_hours(db, r"""SELECT 'k' AS key, '"\u0000"'::json AS payload""")
    assert finished(db) == ["\0"] * 3


def test_overlapping_prepared_transactions_and_other_databases_do_not_stall_it(stamped, cluster):
    db, writer, count = stamped, stamped.connect(), 0

    def overlap():
        nonlocal count
        count += 1
        writer.execute(f"BEGIN; INSERT INTO rows VALUES ({count}); PREPARE TRANSACTION '{count}'")
        if count > 1:
            writer.execute(f"COMMIT PREPARED '{count - 1}'")
        return payloads(db)

    with cluster.database() as elsewhere:
        elsewhere.execute("BEGIN")
        published = wait_until(overlap)
    assert published == list(range(1, len(published) + 1))


def test_a_failing_query_backs_off_and_shows_its_error_to_its_owner(db):
    db.execute("CREATE TABLE t AS SELECT 'secret' AS word; CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    publish_hours(db, f"{BOUNDS} FROM t WHERE word::int > 0")
    state = wait_for_row(db, "publishers", "failures = 2")
    assert (state["state"], state["events"]) == ("retrying", 0)
    assert state["last_error"] == 'invalid input syntax for type integer: "secret"'
    first, second = db.column("SELECT started_at FROM outbox.publisher_runs ORDER BY number LIMIT 2")
    assert second - first >= timedelta(seconds=1)
    assert state["next_run_at"] - second >= timedelta(seconds=2)
    errors = "SELECT last_error FROM outbox.publishers UNION SELECT error FROM outbox.publisher_runs"
    assert db.connect("watcher").column(errors) == ["error 22P02, whose message only the owner may read"]

    db.execute("UPDATE t SET word = '1'")
    call(db, "resume_publisher", "p")
    assert finished(db) == HOURS
    assert db.rows("SELECT failures, last_error FROM outbox.publishers") == [(0, None)]


def test_a_slow_query_holds_up_nothing_and_a_pause_rolls_it_back(db, folder):
    call(db, "create_event_type", "e")
    stream = FileStream(db, folder, "{e}").start()
    gate = stop_inside_second_window(db)
    # The scheduler has to end one relay and start another.
    stream.pause()
    stream.resume()
    emit_numbers(db, "e", 1, 1)
    assert stream.numbers() == [1]
    publish_hours(db, name="other")
    assert finished(db, "other") == HOURS

    call(db, "pause_publisher", "p")
    wait_until(lambda: not gate.waiting())
    assert payloads(db) == twice(HOURS[:1])
    gate.open()
    call(db, "resume_publisher", "p")
    assert finished(db) == twice(HOURS)


def test_a_window_cannot_commit_after_its_publisher_was_changed(db):
    gate = stop_inside_second_window(db)
    with db.connection.transaction():
        call(db, "alter_publisher", "p", query=BOUNDS)
        gate.open()
        blocked = "SELECT true FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
        wait_until(lambda: db.value(blocked))
    assert finished(db) == twice(HOURS[:1]) + HOURS[1:]


def test_a_crash_and_a_failover_neither_skip_nor_repeat_a_window(make_cluster):
    primary = make_cluster({"wal_level": "replica"})
    db = primary.create_database()
    stop_inside_second_window(db)
    standby = primary.standby()
    copy = standby.database(db.name)
    assert "standby" in wait_for_row(copy, "publishers", "state = 'stopped' AND events = 2")["last_error"]
    assert copy.column("SELECT payload FROM outbox.preview_publisher('p')") == twice(HOURS[1:2])

    standby.promote()
    primary.crash()
    assert finished(db) == finished(copy) == twice(HOURS)
    ids = "SELECT id FROM p_outbox ORDER BY seq"
    assert db.column(ids) == copy.column(ids)
    assert "crash" in db.value("SELECT error FROM outbox.publisher_runs WHERE error IS NOT NULL")


def test_a_query_that_runs_too_long_is_ended_even_if_it_resists(db, cluster):
    db.execute("""
        CREATE FUNCTION resist() RETURNS boolean LANGUAGE plpgsql AS $$
        BEGIN
            LOOP BEGIN PERFORM pg_sleep(100); EXCEPTION WHEN query_canceled THEN END; END LOOP;
        END $$""")
    cluster.reload({"outbox.job_timeout": "200ms"})
    try:
        publish_hours(db, f"{BOUNDS} FROM pg_sleep(100)")
        publish_hours(db, f"{BOUNDS} WHERE resist()", name="stubborn")
        wait_for_row(db, "publishers", "name = 'p' AND last_error LIKE '%longer than outbox.job_timeout'")
        wait_for_row(db, "publishers", "name = 'stubborn' AND last_error LIKE 'its worker was ended%'")
    finally:
        cluster.reload({"outbox.job_timeout": "5min"})


def test_it_waits_while_disabled_or_without_a_worker(db, cluster):
    cluster.reload({"outbox.enabled": "off", "outbox.max_job_workers": 1})
    try:
        gate = Gate(db)
        publish_hours(db, f"{BOUNDS} WHERE gate()")
        publish_hours(db, name="second")
        wait_for_row(db, "publishers", "state = 'stopped' AND last_error LIKE 'outbox.enabled is off%'")
        cluster.reload({"outbox.enabled": "on"})
        gate.wait_for_arrival()
        wait_for_row(db, "publishers", "name = 'second' AND events = 0 AND waiting_for LIKE 'a worker%'")
        gate.open()
        assert finished(db) == finished(db, "second") == HOURS
    finally:
        cluster.reload({"outbox.enabled": "on", "outbox.max_job_workers": 2})


def test_it_runs_as_its_owner_and_stops_when_that_role_is_dropped(db):
    db.execute("""
        CREATE ROLE analyst LOGIN; SELECT outbox.grant_admin('analyst'), outbox.create_event_type('p');
        GRANT INSERT ON p_outbox TO PUBLIC""")
    analyst = db.connect("analyst")
    publish_hours(analyst, f"{BOUNDS} WHERE set_config('role', 'none', false) <> ''")
    wait_for_row(db, "publishers", "last_error LIKE 'cannot set parameter%'")
    call(analyst, "alter_publisher", "p", query="SELECT 1 AS key, to_json(current_user) AS payload")
    assert finished(db) == ["analyst"] * 3

    call(analyst, "alter_publisher", "p", end_at="2020-01-01 04:00+00", not_before="2999-01-01")
    analyst.close()
    db.execute("DROP OWNED BY analyst; DROP ROLE analyst")
    wait_for_row(db, "publishers", "state = 'stopped' AND last_error LIKE 'its owner was dropped%'")
    # Its number could be another role's where a dump is restored.
    wait_until(lambda: db.value("SELECT owner::text FROM outbox._publishers") == "-")
    call(db, "alter_publisher", "p", owner="postgres", reset=["not_before"])
    assert finished(db) == ["analyst"] * 3 + ["postgres"]


def test_restored_and_copied_publishers_are_inert_and_go_on_where_they_were(db, cluster, folder):
    gate = stop_inside_second_window(db)
    machine.run(machine.program("pg_dump"), "-d", db.dsn, "-Fc", "-f", folder / "dump")
    with cluster.database() as admin:
        admin.execute("CREATE DATABASE restored")
        restored, copied = cluster.database("restored"), cluster.database("copied")
        for options in [[], ["--clean", "--if-exists"]]:
            machine.run(machine.program("pg_restore"), "-e", *options, "-d", restored.dsn, folder / "dump")
        gate.open()
        finished(db)
        call(db, "alter_publisher", "p", start_at=HOURS[2][0], not_before="2999-01-01")
        db.close()
        admin.execute(f'CREATE DATABASE copied TEMPLATE "{db.name}"')

    for target, expected in [(restored, HOURS), (copied, HOURS + HOURS[2:])]:
        call(target, "alter_publisher", "p", reset=["not_before"])
        assert "resume_publisher" in wait_for_row(target, "publishers", "state = 'stopped'")["last_error"]
        call(target, "resume_publisher", "p")
        assert finished(target) == twice(expected)
        target.drop()


def test_a_running_query_does_not_keep_its_database_from_being_dropped(cluster):
    db = cluster.create_database()
    publish_hours(db, f"{BOUNDS} FROM pg_sleep(100)")
    wait_for_row(db, "publishers", "state = 'running'")
    db.close()
    with cluster.database() as admin:
        admin.execute(f'DROP DATABASE "{db.name}"')
        assert db.name not in admin.column("SELECT datname FROM pg_database")


def test_a_window_waits_for_a_synchronous_standby_as_the_database_is_set_to(make_cluster):
    cluster = make_cluster()
    strict, lax = cluster.create_database(), cluster.create_database()
    lax.execute(f'ALTER DATABASE "{lax.name}" SET synchronous_commit = local')
    cluster.reload({"synchronous_standby_names": "absent"})
    for db in [strict, lax]:
        db.execute("SET synchronous_commit = local")
        publish_hours(db)
    assert finished(lax) == HOURS
    state = wait_for_row(
        strict,
        "publishers",
        "events > 0 OR worker_pid IN (SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep')",
    )
    assert state["events"] == 0
    cluster.reload({"synchronous_standby_names": ""})
    assert finished(strict) == HOURS


def test_a_parallel_concurrent_index_build_does_not_stall_it(stamped):
    db, gate = stamped, Gate(stamped)
    db.execute("""
        CREATE TABLE big WITH (parallel_workers = 1) AS SELECT generate_series(1, 2000) n;
        CREATE FUNCTION slow(n int) RETURNS int IMMUTABLE PARALLEL SAFE LANGUAGE plpgsql
            AS 'BEGIN PERFORM public.gate(); RETURN n; END'""")
    with ThreadPoolExecutor() as pool:
        build = pool.submit(db.connect().execute, "CREATE INDEX CONCURRENTLY ON big (slow(n))")
        try:
            wait_until(lambda: len(gate.waiting()) == 2)
            db.execute("INSERT INTO rows VALUES (1)")
            wait_until(lambda: payloads(db) == [1], 10)
        finally:
            gate.open()
        build.result()


def test_it_does_not_take_the_outbox_that_another_role_has_laid_out(db):
    db.execute("""
        CREATE ROLE stranger LOGIN; CREATE ROLE author LOGIN; GRANT CREATE ON SCHEMA public TO PUBLIC;
        SELECT outbox.grant_admin('stranger'), outbox.grant_admin('author')""")
    # With row security, this outbox's policies and triggers would run as the publisher's owner.
    db.connect("stranger").execute("""
        SELECT outbox.create_event_type('p'); GRANT INSERT ON p_outbox TO PUBLIC;
        ALTER TABLE p_outbox ENABLE ROW LEVEL SECURITY""")
    with pytest.raises(InsufficientPrivilege, match="belongs to role stranger"):
        publish_hours(db.connect("author"))


def test_an_error_about_a_name_or_syntax_may_quote_a_value_too(db):
    db.execute("CREATE TABLE t AS SELECT 'top secret' AS word; CREATE ROLE onlooker LOGIN IN ROLE pg_monitor")
    publish_hours(db, f"{BOUNDS} FROM t WHERE numnode(to_tsquery(word)) > 0")
    assert "top secret" in wait_for_row(db, "publishers", "failures > 0")["last_error"]
    assert "secret" not in db.connect("onlooker").value("SELECT last_error FROM outbox.publishers")
