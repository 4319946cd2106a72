"""pg_upgrade, by the procedure in docs/operations.md.

The new cluster is of the version under test, unless PG_OUTBOX_UPGRADE_TO names the programs of another
staged installation, such as build/pg18/bin.
"""

import os
import shutil
from pathlib import Path

import psycopg
import pytest

from harness import machine
from harness.cluster import Cluster
from harness.stalling import slots
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until


def new_program(name):
    bindir = os.environ.get("PG_OUTBOX_UPGRADE_TO")
    return Path(bindir).resolve() / name if bindir else machine.program(name)


@pytest.fixture
def upgrade(monkeypatch):
    """Stops a cluster, upgrades it in place of itself, and starts it."""

    def run(cluster: Cluster):
        cluster.stop()
        old, new = cluster.data, cluster.folder / "new"
        options = ["--username=postgres", "--auth=trust", "--no-locale", "--encoding=UTF8", "--no-sync"]
        if "checksum version:           0" in machine.run(machine.program("pg_controldata"), old):
            options += [
                option
                for option in ["--no-data-checksums"]
                if option in machine.run(new_program("initdb"), "--help")
            ]
        machine.run_as_server(new_program("initdb"), *options, new)
        shutil.copyfile(old / "postgresql.conf", new / "postgresql.conf")
        # It writes to its working directory.
        command = [
            "env",
            "--chdir",
            cluster.folder,
            new_program("pg_upgrade"),
            "--username=postgres",
            "--no-sync",
        ]
        command += [
            "--old-bindir",
            machine.program("postgres").parent,
            "--old-datadir",
            old,
            "--new-datadir",
            new,
        ]
        machine.run_as_server(
            *command, "--old-port", cluster.port, "--new-port", cluster.port, env=cluster.server_env
        )
        shutil.rmtree(old)
        new.rename(old)
        monkeypatch.setattr("harness.cluster.program", new_program)
        cluster.start()

    return run


def test_upgrade_with_a_backlog_loses_nothing(upgrade, make_cluster, folder):
    cluster = make_cluster()
    with cluster.create_database() as db:
        db.execute("CREATE TABLE orders (n int PRIMARY KEY); CREATE TABLE mutable (id int, payload jsonb)")
        db.execute("CREATE ROLE shop LOGIN IN ROLE pg_read_all_data")
        call(db, "create_event_type", "e")
        call(db, "create_sink", "hook", "http", {"url": "http://127.0.0.1:1", "token": "s3cr3t"})
        call(db, "capture", "orders", "order.changed")
        call(db, "register_table", "mutable", "m")
        behind = FileStream(db, folder, "{e,order.*}", name="behind")
        call(db, "grant_sink", "behind", "shop")
        call(
            db,
            "alter_stream",
            "behind",
            owner="shop",
            options={"tables": {"e_outbox": {"filter": "$.payload.n > 0"}}},
        )
        drained = FileStream(db, folder, "{m}", name="drained").start()
        emit_numbers(db, "e", 1, 1)
        db.execute("""INSERT INTO mutable VALUES (1, '{"n": 1}'); DELETE FROM mutable""")
        assert (behind.numbers(), drained.numbers()) == ([1], [1])

        cluster.reload({"outbox.enabled": "off"})
        for stream in (behind, drained):
            wait_until(lambda stream=stream: stream.status()["relay_pid"] is None)
        db.execute("SELECT pg_drop_replication_slot(slot_name) FROM outbox.status")
        emit_numbers(db, "e", 2, 2)
        db.execute("INSERT INTO orders VALUES (3)")
        settings = db.rows("SELECT to_jsonb(s) FROM outbox.streams s ORDER BY name")

        upgrade(cluster)
        assert db.rows("SELECT to_jsonb(s) FROM outbox.streams s ORDER BY name") == settings
        emit_numbers(db, "e", 0, 0)
        emit_numbers(db, "e", 4, 4)
        cluster.reload({"outbox.enabled": "on"})
        db.execute("INSERT INTO orders VALUES (5)")
        assert list(dict.fromkeys(behind.numbers())) == [1, 2, 3, 4, 5]

        assert "resume_stream" in db.wait_for_state("drained", "stopped")["last_error"]
        drained.resume()
        drained.start()
        db.execute("""INSERT INTO mutable VALUES (2, '{"n": 2}'); DELETE FROM mutable""")
        assert drained.numbers() == [1, 2]
        assert len(slots(db)) == 2

        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.connect("shop").execute("SELECT outbox._lock_configuration()")
        with pytest.raises(psycopg.errors.DependentObjectsStillExist):
            db.execute("ALTER TABLE mutable DROP payload")

        assert db.value("SELECT outbox._sink_options('hook') ->> 'token'") == "s3cr3t"
        assert db.connect("shop").rows("TABLE outbox._secrets_key") == []
        db.execute(
            "SET outbox.allow_data_loss = on; DROP TABLE orders, orders_order_changed_outbox, e_outbox"
        )
        db.execute("DROP TABLE mutable; DROP EXTENSION pg_outbox")
    assert not cluster.crashes()
