"""Migrations under a running stream. What one session can show is in sql/."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from harness import machine
from harness.streams import FileStream, call
from harness.waiting import wait_until

SWAP = [
    "CREATE TABLE copy (LIKE t INCLUDING ALL)",
    "ALTER TABLE t RENAME TO former",
    "ALTER TABLE copy RENAME TO t",
    "DROP TABLE former",
]


def fixes(db, problem):
    return db.column("SELECT fix FROM outbox.diagnose() WHERE problem = %s", [problem])


@pytest.mark.parametrize("kind", ["capture", "register_cdc"])
def test_events_go_on_after_a_table_is_swapped(db, folder, kind):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)")
    call(db, kind, "t", "e")
    stream = FileStream(db, folder).start()
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="has replaced"):
        db.execute(";".join(SWAP))
    for statement in SWAP:
        db.execute(statement)
    [fix] = fixes(db, "table_replaced")
    db.execute(fix)
    assert fixes(db, "table_replaced") == []
    db.execute("INSERT INTO t VALUES (1, 7)")
    assert set(stream.numbers()) == {7}


def test_a_replaced_column_stays_in_the_payload(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a int, state varchar(3))")
    db.execute("SELECT outbox.capture('t', 'e', columns => '{id,a}', condition => $$ state <> 'new' $$)")
    db.execute("ALTER TABLE t ADD b text; ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO a")
    db.execute("INSERT INTO t VALUES (1, 'old', 'x')")
    assert db.column("SELECT payload FROM t_e_outbox") == [{"id": 1, "a": "x"}]


def test_a_predicate_outlives_a_wider_column_in_other_sessions(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, state varchar(3))")
    db.execute("SELECT outbox.capture('t', 'e', condition => $$ state <> 'new' $$)")
    db.execute(
        "SELECT outbox.capture_aggregate('t', 'a', query => 'SELECT to_json(state) FROM t WHERE id = $1')"
    )
    writer = db.connect()
    writer.execute("INSERT INTO t VALUES (1, 'old')")
    db.execute("ALTER TABLE t ALTER state TYPE varchar(9), ALTER id TYPE bigint")
    writer.execute("INSERT INTO t VALUES (2, 'new'), (5000000000, 'shipped')")
    assert db.column("SELECT key FROM t_e_outbox ORDER BY seq") == ["1", "5000000000"]
    assert sorted(db.column("SELECT payload FROM t_a_outbox")) == ["new", "old", "shipped"]


@pytest.mark.parametrize("kind", ["capture", "register_cdc"])
def test_a_rewrite_is_a_problem_until_the_rows_are_sent_again(db, folder, kind):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int)")
    call(db, kind, "t", "e")
    stream = FileStream(db, folder).start()
    db.execute("INSERT INTO t VALUES (1, 1)")
    assert stream.numbers() == [1]
    db.execute("ALTER TABLE t ALTER n TYPE bigint USING n * 100")
    assert "without events" in db.notices[-1]
    [fix] = fixes(db, "unsent_changes")
    db.execute(fix)
    wait_until(lambda: fixes(db, "unsent_changes") == [])
    assert stream.numbers() == [1, 100]


@pytest.mark.parametrize(
    ("declaration", "rename", "name"),
    [
        ("capture('s.t', 'e')", "ALTER SCHEMA s RENAME TO u; CREATE SCHEMA s", "u.t"),
        ("capture('s.t', 'e')", "ALTER TABLE s.t RENAME TO u", "s.u"),
        ("create_event_type('e', 's.t')", "ALTER TABLE s.t SET SCHEMA public", "public.t"),
    ],
)
def test_a_rename_sees_a_declaration_that_commits_meanwhile(db, declaration, rename, name):
    db.execute("CREATE SCHEMA s; CREATE TABLE s.t (id int PRIMARY KEY)")
    declarer, renamer = db.connect(), db.connect()
    declarer.execute(f"BEGIN; SELECT outbox.{declaration}")
    waits = f"SELECT pg_blocking_pids({renamer.value('SELECT pg_backend_pid()')}) <> '{{}}'"
    with ThreadPoolExecutor() as pool:
        renaming = pool.submit(renamer.execute, rename)
        wait_until(lambda: renaming.done() or db.value(waits))
        declarer.execute("COMMIT")
        renaming.result()
    assert db.column("SELECT label::jsonb #>> '{outbox,source}' FROM pg_seclabel") == [name]
    db.execute("CREATE TABLE s.t (id int PRIMARY KEY)")
    assert len(fixes(db, "table_replaced")) == declaration.startswith("capture")


def test_an_old_snapshot_does_not_hide_a_capture_from_a_migration(db):
    db.execute("CREATE SCHEMA s; CREATE TABLE s.t (id int PRIMARY KEY, n int); CREATE TABLE other (id int)")
    commands = [
        "ALTER TABLE s.t RENAME TO u",
        "ALTER TABLE s.t SET SCHEMA public",
        "ALTER SCHEMA s RENAME TO u",
        "ALTER TABLE s.t RENAME n TO m",
        "ALTER TABLE s.t DROP n",
        "ALTER TABLE s.t ALTER n TYPE text",
        "CREATE TABLE child () INHERITS (s.t)",
        "DROP TABLE s.t",
    ]
    sessions = {command: db.connect() for command in commands}
    for session in sessions.values():
        session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    call(db, "capture", "s.t", "e")

    accepted = []
    for command, session in sessions.items():
        session.execute("ALTER TABLE other RENAME TO another")
        with suppress(psycopg.errors.SerializationFailure):
            session.execute(command)
            accepted.append(command)
        session.execute("ROLLBACK")
    assert accepted == []
    for command in commands[:6] + commands[7:]:
        db.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {command}; ROLLBACK")


def test_what_nobody_has_decided_is_still_undecided_after_a_restore(db, admin):
    for table in ("kept", "gone", "t"):
        db.execute(f"""CREATE TABLE {table} (hole int, id int PRIMARY KEY, n int);
                       ALTER TABLE {table} DROP hole;
                       SELECT outbox.capture('{table}', '{table}')""")
    db.execute("ALTER TABLE kept RENAME TO former; DROP TABLE gone; ALTER TABLE t RENAME n TO old")
    db.execute("CREATE TABLE kept (id int); CREATE TABLE gone (id int); ALTER TABLE t ADD n int")
    db.execute("ALTER TABLE t RENAME old TO older")
    undecided = "SELECT problem, object, message, fix FROM outbox.diagnose() WHERE problem LIKE '%replaced'"
    assert len(db.rows(undecided)) == 3

    admin.execute("CREATE DATABASE restored")
    with db.cluster.database("restored") as restored:
        dump = machine.run(machine.program("pg_dump"), "-d", db.dsn)
        machine.run(machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", restored.dsn, input=dump)
        assert restored.rows(undecided) == db.rows(undecided)
        restored.execute("SELECT outbox.dismiss('gone'), outbox.dismiss('kept'); ALTER TABLE t DROP older")
        assert restored.rows(undecided) == []


def test_a_key_column_that_is_replaced_is_a_problem(db):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, other uuid NOT NULL DEFAULT gen_random_uuid());
        INSERT INTO t VALUES (1);
        SELECT outbox.register_cdc('t', 'e')""")
    db.execute("ALTER TABLE t DROP id; ALTER TABLE t RENAME other TO id; ALTER TABLE t ADD PRIMARY KEY (id)")
    assert len(fixes(db, "unsent_changes")) == 1
