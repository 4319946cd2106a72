"""Switchovers and a failover under real Patroni, with the configuration that the manual gives."""

import itertools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from harness import machine
from harness.cluster import server_version
from harness.stalling import slots, wait_for_error
from harness.streams import FileStream, call, emit_numbers
from harness.tools.patroni import Patroni
from harness.waiting import wait_until

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]

SECTION = (machine.ROOT / "docs/operations.md").read_text().split("\n## Patroni\n")[1].split("\n## ")[0]
BASIC, SERVER_COPIES, PATRONI_COPIES, IS_READY = re.findall(r"```\w+\n(.*?)```", SECTION, re.DOTALL)


@pytest.fixture
def patroni():
    with Patroni() as running:
        try:
            running.edit_config(BASIC)
            wait_until(lambda: sum("pending_restart" in entry for entry in running.listing()) == 2, 60)
            running.control("restart", "--force", "test")
            yield running
        finally:
            print(running.logs())
        for member in running.members:
            assert not re.search("was terminated by signal|PANIC:", member.log())


@pytest.fixture
def stream(patroni, folder):
    primary, _ = patroni.wait_for_roles()
    with primary.database() as admin:
        admin.execute("CREATE DATABASE shop")
    db = primary.database("shop")
    db.execute("""
        CREATE EXTENSION pg_outbox;
        CREATE TABLE items (id bigserial PRIMARY KEY, n int);
        INSERT INTO items (n) SELECT generate_series(1, 200)""")
    call(db, "register_cdc", "items", "item.{op}")
    return FileStream(db, folder, "{item.*}").start()


def assert_mirrors(stream):
    mirror = {}
    for event in stream.events(120):
        if event["type"] == "item.deleted":
            mirror.pop(event["data"]["id"], None)
        else:
            mirror[event["data"]["id"]] = event["data"]["n"]
    assert mirror == dict(stream.db.rows("SELECT id, n FROM items"))


def switch_over(patroni, stream):
    """Return the former primary."""
    primary, standby = patroni.wait_for_roles()
    patroni.control("switchover", "--force", "--candidate", standby.name, "test")
    wait_until(lambda: patroni.wait_for_roles() == (standby, primary), 120)
    stream.db = standby.database("shop")
    return primary


@contextmanager
def load(patroni):
    """Inserts, updates and deletes, on whichever member takes them. Gives each commit's member."""
    done = threading.Event()
    commits = []

    def write(seed):
        dice = random.Random(seed)
        row = "(SELECT id FROM items ORDER BY id OFFSET %(n)s LIMIT 1)"
        statements = [
            "INSERT INTO items (n) VALUES (%(n)s)",
            f"UPDATE items SET n = n + 1 WHERE id = {row}",
            f"DELETE FROM items WHERE id = {row}",
        ]
        for member in itertools.cycle(patroni.members):
            with suppress(psycopg.Error), member.database("shop") as session:
                while not done.wait(0.005):
                    session.execute(dice.choice(statements), {"n": dice.randrange(100)})
                    commits.append(member.name)
            if done.wait(0.01):
                return

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, seed) for seed in range(2)]
        try:
            yield commits
        finally:
            done.set()
        for writer in writers:
            writer.result()


def wait_for_copy(patroni):
    """Until the standby's copy of the slot is usable, by the manual's own check."""

    def is_ready():
        with suppress(psycopg.OperationalError), patroni.wait_for_roles()[1].database("shop") as session:
            return session.rows(IS_READY) == [("s", True)]

    wait_until(is_ready, 180)


def wait_for_commits(commits, member):
    start = len(commits)
    wait_until(lambda: commits[start:].count(member.name) >= 200, 90)


def test_a_mirror_survives_switchovers_and_a_failover(patroni, stream):
    patroni.edit_config(
        SERVER_COPIES if server_version() >= 17 else json.dumps(stream.db.value(PATRONI_COPIES))
    )
    with load(patroni) as commits:
        for _ in range(2):
            wait_for_copy(patroni)
            switch_over(patroni, stream)
            wait_for_commits(commits, stream.db.cluster)
            stream.db.wait_for_delivery("s", 60)
        # Only the server needs a former primary's slot out of its way. Patroni moves it along.
        dropped = sum(member.log().count("pg_outbox dropped replication slot") for member in patroni.members)
        assert dropped == (1 if server_version() >= 17 else 0)

        wait_for_copy(patroni)
        primary, standby = patroni.wait_for_roles()
        primary.crash()
        wait_for_commits(commits, standby)
        stream.db = standby.database("shop")
        stream.db.wait_for_delivery("s", 60)
        primary.start()
        wait_for_copy(patroni)
    assert_mirrors(stream)
    kinds = [event["type"] for event in stream.written()]
    assert kinds.count("item.snapshot") == 200
    assert kinds.count("item.deleted") > 100
    assert all("its replication slot" not in member.log() for member in patroni.members)


def test_without_a_copy_the_gap_ends_at_the_promotion_and_the_old_slots_go(patroni, stream, folder):
    call(stream.db, "create_event_type", "e")
    recovering = FileStream(stream.db, folder, "{e}", name="recovering").start()
    recovering.pause()
    emit_numbers(stream.db, "e", 1, 2)
    former = switch_over(patroni, stream)

    wait_for_error(stream.db, "s", "ends at")
    assert stream.status()["state"] == "stopped"
    stream.db.execute("DELETE FROM items WHERE id <= 100")
    with former.database("shop") as session:
        wait_until(lambda: not slots(session))
    stream.resume()
    assert_mirrors(stream)
    recovering.db = stream.db
    recovering.resume()
    assert recovering.numbers() == [1, 2]
