"""The harness does to servers and brokers what the other tests rely on."""

import psycopg
import pytest
from confluent_kafka import Producer

from harness.machine import json_lines
from harness.waiting import wait_until


@pytest.mark.smoke
def test_server_writes_to_the_folder(db, folder):
    path = folder / "lines.json"
    assert json_lines(path) == []
    db.execute(f"COPY (SELECT to_json(extname) FROM pg_extension ORDER BY oid) TO '{path}'")
    assert json_lines(path) == ["plpgsql", "pg_outbox"]


def test_crash_is_noticed_and_survived(make_cluster):
    cluster = make_cluster()
    db = cluster.create_database()
    db.execute("CREATE TABLE kept AS SELECT 1 AS n; CREATE UNLOGGED TABLE lost AS SELECT 1 AS n")
    cluster.restart()
    assert cluster.crashes() == []
    cluster.crash()
    assert cluster.crashes() != []
    assert db.column("TABLE kept UNION ALL TABLE lost") == [1]


def test_a_transaction_that_a_restart_ended_does_not_seem_to_commit(make_cluster):
    db = make_cluster().database()
    db.execute("BEGIN; CREATE TABLE lost ()")
    db.cluster.restart()
    with pytest.raises(psycopg.OperationalError):
        db.execute("COMMIT")
    assert db.value("SELECT to_regclass('lost')") is None


def test_standby_follows_and_is_promoted(make_cluster):
    primary = make_cluster()
    copy = primary.standby().database()
    primary.database().execute("CREATE TABLE replicated ()")
    wait_until(lambda: copy.value("SELECT to_regclass('replicated')"))
    copy.cluster.promote()
    copy.cluster.reload({"work_mem": "7MB"})
    assert copy.connect().rows("SELECT pg_is_in_recovery(), current_setting('work_mem')") == [(False, "7MB")]


def test_timeout_names_the_condition():
    with pytest.raises(AssertionError, match=r"(?s)still 0 after.*6 - 6.*more detail"):
        wait_until(lambda: 6 - 6, 0, lambda: "more " + "detail")


def test_topic_is_read_to_its_end(kafka):
    topic = kafka.create_topic(partitions=3)
    assert kafka.read_all(topic) == []
    producer = Producer({"bootstrap.servers": kafka.bootstrap, "enable.idempotence": True})
    for number in range(10):
        producer.produce(topic, str(number), partition=number % 2)
    assert producer.flush(30) == 0
    assert kafka.count(topic) == 10
    assert len(kafka.consume(topic, 4)) == 4
    assert sorted(record.json() for record in kafka.read_all(topic)) == list(range(10))
