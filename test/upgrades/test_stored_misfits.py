"""Streams that 0.1.0 accepted, and that create_stream now refuses."""

import pytest

from harness import machine
from harness.releases import ReleasedCluster
from harness.streams import FileStream, call

STREAMS = "SELECT name, filter, options FROM outbox.streams ORDER BY name"
MISFITS = "SELECT object FROM outbox.diagnose() WHERE problem = 'stream_misfit' ORDER BY object"


# It may have to build the release.
@pytest.mark.timeout(900)
def test_they_outlast_the_update_and_a_restore(folder):
    with ReleasedCluster("0.1.0") as cluster:
        db = cluster.create_database()
        db.execute("""
            CREATE TABLE t (id int PRIMARY KEY, tenant text);
            CREATE TABLE carts (id int PRIMARY KEY); CREATE TABLE items (id int PRIMARY KEY REFERENCES carts);
            SELECT outbox.register_cdc('t', 't'), outbox.capture_aggregate('carts', 'cart', '{items}')""")
        tenant = FileStream(db, folder, "{t}", "tenant", filter='$.payload.tenant == "a"').start()
        child = FileStream(db, folder, "{cart}", "child", filter="$.payload.items[*].id == 1")
        FileStream(
            db, folder, "{cart}", "odd", filter="$.key == 1", format="payload", options={"key_column": "x"}
        )
        stored = db.rows(STREAMS)
        cluster.install_new_files()
        cluster.restart()
        db.execute("ALTER EXTENSION pg_outbox UPDATE")
        assert (db.rows(STREAMS), db.column(MISFITS)) == (stored, ["child", "tenant"])

        db.execute("ALTER TABLE t ADD note text; ALTER TABLE carts ADD note text")
        call(db, "alter_sink", "odd", {"path": str(folder / "moved")})
        db.execute("INSERT INTO t VALUES (1, 'a'); DELETE FROM t")
        assert "REPLICA IDENTITY FULL" in db.wait_for_state("tenant", "blocked")["last_error"]
        call(db, "alter_stream", "tenant", on_error="dead_letter")
        assert [event["op"] for event in tenant.events()] == ["create"]

        db.execute("INSERT INTO carts VALUES (1); INSERT INTO items VALUES (1)")
        db.execute("DELETE FROM items; DELETE FROM carts")
        assert 'needs member "items"' in db.wait_for_state("child", "blocked")["last_error"]
        call(db, "alter_stream", "child", on_error="dead_letter")
        db.wait_for_delivery("child")
        assert call(db, "redrive", "child") == 1
        assert [event["op"] for event in child.events()] == ["create"]
        assert db.column("SELECT op FROM outbox.dead_letters WHERE stream = 'child'") == ["delete"]

        db.execute("CREATE DATABASE restored")
        with cluster.database("restored") as restored:
            dump = machine.run(machine.program("pg_dump"), "-d", db.dsn)
            machine.run(
                machine.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-d", restored.dsn, input=dump
            )
            restored.execute("SELECT outbox.resume_stream(name) FROM outbox.streams")
            assert (restored.rows(STREAMS), restored.column(MISFITS)) == (stored, ["child", "tenant"])
            assert restored.column("SELECT delete_lacks FROM outbox._outboxes WHERE generated") == [
                '["items"]'
            ]
