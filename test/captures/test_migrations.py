"""Migrations under a running stream. What one session can show is in sql/."""

import psycopg
import pytest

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
