"""A partition leaves its outbox only if that loses no event."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.stalling import wait_for_error
from harness.streams import FileStream, await_horizons, call, refusal
from harness.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(brisk_cluster):
    return brisk_cluster


REMOVALS = [
    "DROP TABLE old.{}",
    "ALTER TABLE parted DETACH PARTITION old.{}",
    "ALTER TABLE parted DETACH PARTITION old.{} CONCURRENTLY",
]


@pytest.fixture
def parted(db):
    db.execute("""
        CREATE SCHEMA old;
        CREATE TABLE parted (id int, payload jsonb) PARTITION BY LIST (id);
        CREATE TABLE old.first PARTITION OF parted FOR VALUES IN (1);
        CREATE TABLE old.second PARTITION OF parted FOR VALUES IN (2) PARTITION BY LIST (id);
        CREATE TABLE below PARTITION OF old.second DEFAULT;
        SELECT outbox.register_table('parted', 'parted', append_only => true)""")
    return lambda n: db.execute(f"INSERT INTO parted VALUES ({n}, jsonb_build_object('n', {n}))")


def wait_for_waiters(db):
    wait_until(lambda: db.value("SELECT true FROM pg_locks WHERE NOT granted"))


def stream_that_has_not_begun(db, folder):
    with db.connection.transaction():
        stream = FileStream(db, folder)
        call(db, "pause_stream", "s")
    return stream


@pytest.mark.parametrize("removal", REMOVALS)
def test_partition_stays_until_a_recovering_stream_has_its_rows(db, folder, parted, removal):
    stream = FileStream(db, folder).start()
    parted(1)
    await_horizons(db, "s", "parted")
    stream.drop_slot()
    parted(2)
    with db.connect() as blocker:
        blocker.execute("BEGIN; SELECT pg_current_xact_id()")  # the new slot waits for this
        stream.resume()
        wait_for_error(db, "s", "creating the replication slot")
        for statement in (removal.format("second"), "DROP TABLE below", "DROP SCHEMA old CASCADE"):
            assert "allow_data_loss" in refusal(db, statement)
        db.execute(removal.format("first"))
    assert stream.numbers() == [1, 2]
    db.execute(removal.format("second"))


@pytest.mark.parametrize("removal", REMOVALS)
def test_partition_stays_until_its_events_are_delivered(db, folder, parted, removal):
    stream = FileStream(db, folder).start()
    stream.pause()
    parted(1)
    assert "may not have delivered" in refusal(db, removal.format("first"))
    stream.resume()
    stream.start()
    parted(2)
    for name in ("first", "second"):
        db.execute(removal.format(name))
    assert stream.numbers() == [1, 2]


@pytest.mark.parametrize("removal", REMOVALS)
def test_partition_that_is_not_append_only_leaves_its_events_to_the_slot(db, folder, parted, removal):
    call(db, "alter_table", "parted", append_only=False)
    stream = FileStream(db, folder).start()
    stream.pause()
    parted(1)
    db.execute(removal.format("first"))
    stream.resume()
    assert stream.numbers() == [1]


def test_session_may_give_up_the_events_of_a_partition(db, folder, parted):
    parted(1)
    parted(2)
    stream = stream_that_has_not_begun(db, folder)
    assert "allow_data_loss" in refusal(db, "DROP TABLE old.first")
    start = len(db.cluster.log())
    db.execute("SET outbox.allow_data_loss = on; DROP TABLE old.first")
    assert 'WARNING:  removing a table whose events stream "s" may not have' in db.cluster.log(start)
    stream.resume()
    assert stream.numbers() == [2]


@pytest.mark.smoke
def test_row_that_commits_while_the_drop_waits_is_seen(db, folder, parted):
    db.execute("BEGIN")
    parted(1)
    stream = FileStream(db.connect(), folder)
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(refusal, db.connect(), "DROP TABLE old.first")
        try:
            wait_until(
                lambda: db.value("SELECT true FROM pg_locks WHERE locktype = 'relation' AND NOT granted")
            )
        finally:
            db.execute("COMMIT")
        assert "allow_data_loss" in refused.result()
    assert stream.numbers() == [1]


@pytest.mark.parametrize("doomed", ["old.first", "parted"])
def test_neither_an_old_snapshot_nor_row_security_hides_a_row(db, folder, parted, doomed):
    db.execute("""
        CREATE ROLE app; ALTER TABLE old.first OWNER TO app;
        ALTER TABLE old.first ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""")
    stream_that_has_not_begun(db, folder)
    migration = db.connect()
    migration.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    parted(1)
    assert "wait_for_delivery" in refusal(migration, f"DROP TABLE {doomed}")


def test_search_for_rows_keeps_no_lock_to_deadlock_on(db, folder, parted):
    stream_that_has_not_begun(db, folder)
    db.execute("BEGIN; LOCK ONLY parted")
    with ThreadPoolExecutor(1) as pool:
        dropped = pool.submit(db.connect().execute, "DROP TABLE old.first")
        try:
            wait_for_waiters(db)
            db.execute("LOCK old.first NOWAIT")
        finally:
            db.execute("COMMIT")
        dropped.result()


def test_concurrent_detach_sees_a_stream_and_a_row_that_came_while_it_waited(db, folder, parted):
    detach = "ALTER TABLE parted DETACH PARTITION old.first"
    db.execute("BEGIN")
    parted(1)
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(refusal, db.connect(), f"{detach} CONCURRENTLY")
        try:
            wait_until(lambda: db.value("SELECT bool_or(inhdetachpending) FROM pg_inherits"))
            stream = stream_that_has_not_begun(db.connect(), folder)
        finally:
            db.execute("COMMIT")
        assert "wait_for_delivery" in refused.result()
    assert "wait_for_delivery" in refusal(db, f"{detach} FINALIZE")
    stream.resume()
    assert stream.numbers() == [1]
    db.execute(f"{detach} FINALIZE")


@pytest.fixture
def lose_slot(db, folder, parted):
    """A stream has yet to send a row of old.first. Calling this lets its relay start, without the slot."""
    stream = FileStream(db, folder).start()
    db.cluster.reload({"outbox.enabled": "off"})
    wait_until(lambda: stream.status()["relay_pid"] is None)
    parted(1)

    def lose():
        db.execute("SELECT pg_drop_replication_slot(%s)", [stream.status()["slot_name"]])
        db.cluster.reload({"outbox.enabled": "on"})
        return stream

    yield lose
    db.cluster.reload({"outbox.enabled": "on"})


@pytest.mark.parametrize("removal", REMOVALS)
def test_recovery_that_begins_while_the_removal_waits_is_seen(db, lose_slot, removal):
    call(db, "alter_table", "parted", append_only=False)
    with ThreadPoolExecutor(1) as pool:
        with db.connect() as reader:
            reader.execute("BEGIN; TABLE parted")
            refused = pool.submit(refusal, db.connect(), removal.format("first"))
            wait_for_waiters(db)
            stream = lose_slot()
            db.wait_for_state("s", "stopped")
        assert "yet to catch up" in refused.result()
    stream.resume()
    assert stream.numbers() == [1]


@pytest.mark.parametrize(
    "removal", [*REMOVALS[:2], "DROP SCHEMA old CASCADE", "SELECT outbox.unregister('parted', force => true)"]
)
def test_recovery_that_begins_before_the_removal_commits_stops(db, lose_slot, removal):
    with db.connect() as migration:
        migration.execute(f"BEGIN; SET outbox.allow_data_loss = on; {removal.format('first')}")
        lose_slot()
        wait_for_waiters(db)
        migration.execute("COMMIT")
    wait_for_error(db, "s", "events may be missing")


def test_settings_of_a_dump_do_not_take_a_partition_from_a_catch_up(db, folder, parted):
    parted(1)
    stream_that_has_not_begun(db, folder)
    db.execute("SET check_function_bodies = off; SET client_min_messages = warning")
    assert "yet to catch up" in refusal(db, "DROP TABLE old.first")


@pytest.mark.parametrize("removal", [*REMOVALS, "DROP SCHEMA old CASCADE"])
def test_stream_recovers_after_a_delivered_partition_has_left(db, folder, parted, removal):
    db.execute("CREATE TABLE third PARTITION OF parted FOR VALUES IN (3)")
    stream = FileStream(db, folder).start()
    parted(1)
    await_horizons(db, "s", "parted")
    stream.pause()
    parted(3)
    for name in ("first", "second") if "{}" in removal else ("",):
        db.execute(removal.format(name))
    stream.drop_slot()
    stream.resume()
    assert stream.numbers() == [1, 3]


def test_row_that_commits_while_the_drop_waits_is_seen_without_a_catch_up(db, folder, parted):
    FileStream(db, folder).start().pause()
    with ThreadPoolExecutor(1) as pool:
        with db.connection.transaction():
            parted(1)
            refused = pool.submit(refusal, db.connect(), "DROP TABLE old.first")
            wait_for_waiters(db)
        assert "may not have delivered" in refused.result()


@pytest.mark.parametrize("removal", REMOVALS)
def test_partition_made_while_the_stream_has_no_slot_stays(db, folder, parted, removal):
    stream = FileStream(db, folder, options={"on_slot_loss": "stop"}).start()
    stream.drop_slot()
    stream.resume()
    db.wait_for_state("s", "stopped")
    db.execute("CREATE TABLE old.third PARTITION OF parted FOR VALUES IN (3)")
    parted(3)
    assert "allow_data_loss" in refusal(db, removal.format("third"))
    stream.resume()
    assert stream.numbers() == [3]


@pytest.mark.parametrize("rename", ["TABLE old.first", "TABLE parted", "SCHEMA old"])
def test_rename_does_not_hide_a_partition_from_a_concurrent_detach(db, folder, parted, rename):
    parted(1)
    with ThreadPoolExecutor(1) as pool:
        with db.connect() as reader:
            reader.execute("BEGIN; SELECT FROM parted WHERE id = 2")
            refused = pool.submit(refusal, db.connect(), REMOVALS[2].format("first"))
            wait_until(lambda: db.value("SELECT bool_or(inhdetachpending) FROM pg_inherits"))
            stream = stream_that_has_not_begun(db, folder)
            (reader if rename == "TABLE parted" else db).execute(f"ALTER {rename} RENAME TO archived")
        assert "allow_data_loss" in refused.result()
    stream.resume()
    assert stream.numbers() == [1]


def test_drop_follows_a_parent_that_is_renamed_while_it_waits(db, folder, parted):
    stream_that_has_not_begun(db, folder)
    with ThreadPoolExecutor(1) as pool, db.connect() as migration:
        migration.execute("BEGIN; ALTER TABLE parted RENAME TO renamed")
        dropped = pool.submit(db.connect().execute, "DROP TABLE old.first")
        wait_for_waiters(db)
        migration.execute("COMMIT")
        dropped.result()
    assert db.value("SELECT to_regclass('old.first')") is None


@pytest.mark.parametrize("removal", REMOVALS)
def test_removal_that_waits_for_an_attach_sees_its_rows(db, folder, parted, removal):
    db.execute("""CREATE TABLE old.third (LIKE parted); INSERT INTO old.third VALUES (3, '{"n": 3}')""")
    stream = FileStream(db, folder).start()
    stream.pause()
    with ThreadPoolExecutor(1) as pool, db.connect() as migration:
        migration.execute("BEGIN; ALTER TABLE parted ATTACH PARTITION old.third FOR VALUES IN (3)")
        refused = pool.submit(refusal, db.connect(), removal.format("third"))
        wait_for_waiters(db)
        migration.execute("COMMIT")
        assert "yet to catch up" in refused.result()
    stream.resume()
    assert stream.numbers() == [3]


@pytest.mark.parametrize("doomed", ["part", "late"])
def test_drop_that_waits_for_a_registration_sees_it(db, folder, doomed):
    db.execute("""CREATE TABLE late (id int, payload jsonb) PARTITION BY LIST (id);
                  CREATE TABLE part PARTITION OF late DEFAULT""")
    with ThreadPoolExecutor(1) as pool, db.connect() as migration:
        migration.execute("BEGIN; SELECT outbox.register_table('late', 'late', append_only => true)")
        stream = FileStream(migration, folder)
        migration.execute("""INSERT INTO late VALUES (1, '{"n": 1}')""")
        refused = pool.submit(refusal, db.connect(), f"DROP TABLE {doomed}")
        wait_for_waiters(db)
        migration.execute("COMMIT")
        assert "yet to catch up" in refused.result()
    stream.db = db
    assert stream.numbers() == [1]


def test_drop_of_several_tables_locks_them_in_its_own_order(db, folder, parted):
    db.execute("CREATE TABLE orders (id int)")
    stream = FileStream(db, folder).start()
    with ThreadPoolExecutor(1) as pool:
        with db.connection.transaction():
            db.execute("INSERT INTO orders VALUES (2)")
            dropped = pool.submit(db.connect().execute, "DROP TABLE orders, old.first")
            wait_for_waiters(db)
            db.execute("LOCK parted IN ROW EXCLUSIVE MODE NOWAIT")
            parted(2)
            call(db, "pause_stream", "s")
        dropped.result()
    stream.resume()
    assert stream.numbers() == [2]


@pytest.mark.parametrize("removal", REMOVALS[:2])
def test_old_snapshot_does_not_hide_that_a_table_has_joined(db, folder, parted, removal):
    db.execute("""CREATE TABLE old.third (LIKE parted); INSERT INTO old.third VALUES (3, '{"n": 3}')""")
    stream = FileStream(db, folder).start()
    stream.pause()
    with db.connect() as migration:
        migration.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        db.execute("ALTER TABLE parted ATTACH PARTITION old.third FOR VALUES IN (3)")
        migration.execute("CREATE TABLE unrelated (); DROP TABLE unrelated")
        assert "since the transaction's snapshot" in refusal(migration, removal.format("third"))
    stream.resume()
    assert stream.numbers() == [3]


@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "SERIALIZABLE"])
def test_ordinary_role_removes_other_tables_under_any_isolation(db, parted, isolation):
    role = f"app_{db.name}"
    db.execute(f"CREATE ROLE {role} LOGIN; CREATE SCHEMA AUTHORIZATION {role}")
    with db.connect(role) as app:
        app.execute("CREATE TABLE whole (id int) PARTITION BY LIST (id)")
        app.execute("CREATE TABLE part PARTITION OF whole DEFAULT")
        app.execute(f"BEGIN ISOLATION LEVEL {isolation}")
        app.execute("ALTER TABLE whole DETACH PARTITION part; DROP TABLE whole, part; COMMIT")
    assert db.rows("SELECT FROM pg_tables WHERE schemaname = %s", [role]) == []


def test_drop_that_waits_during_a_catch_up_lets_the_configuration_change(db, folder, parted):
    db.execute("CREATE TABLE archive ()")
    stream_that_has_not_begun(db, folder)
    with ThreadPoolExecutor(1) as pool:
        with db.connection.transaction():
            db.execute("TABLE archive")
            dropped = pool.submit(db.connect().execute, "DROP TABLE old.first, archive")
            wait_for_waiters(db)
            call(db, "create_event_type", "e")
        dropped.result()
    assert db.value("SELECT to_regclass('old.first')") is None


@pytest.mark.parametrize("table", ["old.first", "parted"])
def test_drop_owned_is_checked_for_the_tables_in_the_roles_schemas(db, folder, parted, table):
    role = f"keeper_{db.name}"
    db.execute(f"CREATE ROLE {role}; CREATE SCHEMA kept AUTHORIZATION {role}")
    parted(1)
    db.execute(f"ALTER TABLE {table} SET SCHEMA kept")
    stream_that_has_not_begun(db, folder)
    assert "give up the events" in refusal(db, f"DROP OWNED BY {role} CASCADE")
    db.execute(f"SET outbox.allow_data_loss = on; DROP OWNED BY {role} CASCADE")
