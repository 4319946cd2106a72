"""A consumer that applies a table's events by key holds exactly the table's rows.

Each seed gives random tables and transactions. A failure is reported as the shortest script found to fail.
MIRROR_SEEDS=2000 runs that many, and MIRROR_SEEDS=70-80 a range. MIRROR_KINDS=cdc leaves out other mirrors.
"""

import os

import pytest

from mirror.run import KINDS, Run
from mirror.scripts import Script, Transaction, generate
from mirror.shrink import shrink
from mirror.tables import Tables

SEEDS = range(*map(int, os.environ.get("MIRROR_SEEDS", "50").split("-")))
CHOSEN_KINDS = os.environ.get("MIRROR_KINDS", ",".join(KINDS)).split(",")


@pytest.fixture(scope="module")
def db(cluster):
    log_start = len(cluster.log())
    database = cluster.create_database()
    database.execute("SET jit = off; SET log_min_messages = panic")
    yield database
    database.drop()
    assert not cluster.crashes(log_start), "the server crashed"


def shortest_failure(db, script, kinds):
    return Run(db, shrink(script, lambda simpler: Run(db, simpler, kinds).failure is not None), kinds)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mirror_ends_with_the_table(db, seed):
    script = generate(seed)
    run = Run(db, script, CHOSEN_KINDS)
    if run.failure:
        shortest = shortest_failure(db, script, CHOSEN_KINDS)
        pytest.fail((shortest if shortest.failure else run).report(), pytrace=False)
    assert run.events > 0


def test_a_missing_event_is_found_and_shrunk(db):
    unseen = "SET LOCAL session_replication_role = replica; DELETE FROM t"
    transactions = (
        Transaction(("INSERT INTO t (id) VALUES (1)", "UPDATE t SET n = 1")),
        Transaction(("UPDATE t SET n = 2", unseen)),
    )
    run = shortest_failure(db, Script(Tables(is_composite=True), transactions), ["capture"])
    assert run.script.tables == Tables()
    assert [each for transaction in run.script.transactions for each in transaction.statements] == [
        "INSERT INTO t (id) VALUES (1)",
        unseen,
    ]
    assert "key 1: the table has None" in run.failure
