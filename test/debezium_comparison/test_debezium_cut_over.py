"""Under load, the real Debezium stops and pg_outbox goes on from its slot."""

import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from psycopg import errors

from harness.debezium import WITHOUT_SCHEMAS, outbox_router
from harness.streams import call
from harness.waiting import wait_until

WRITERS = 3


@contextmanager
def load(db, statement):
    """Each writer runs `statement` with its number and 1, 2, 3... Yields how far each has come."""
    done = threading.Event()
    written = dict.fromkeys(range(WRITERS), 0)

    def write(writer, session):
        while not done.wait(0.005):
            session.execute(statement.format(writer=writer, n=written[writer] + 1))
            written[writer] += 1

    with ThreadPoolExecutor(WRITERS) as pool:
        writers = [pool.submit(write, writer, db.connect()) for writer in written]
        try:
            yield written
        finally:
            done.set()
    for writer in writers:
        writer.result()


def cut_over(db, kafka, connector, statement, register, **stream):
    """Follows docs/debezium.md. Returns how many events each writer has committed."""

    def write_more():
        goal = sum(written.values()) + 100
        wait_until(lambda: sum(written.values()) > goal)

    def take_over():
        call(db, "create_stream", "s", "bus", "{*}", start=f"slot:{connector.name}", **stream)

    call(db, "create_sink", "bus", "kafka", {"bootstrap.servers": kafka.bootstrap})
    connector.start()
    with load(db, statement) as written:
        write_more()
        db.execute(register)
        connector.wait_for_delivery()
        with pytest.raises(errors.ObjectInUse):
            take_over()
        connector.remove()
        write_more()
        take_over()
        db.wait_for_delivery("s")
        db.execute("SELECT pg_drop_replication_slot(%s)", [connector.name])
        write_more()
    db.wait_for_delivery("s")
    assert 200 < db.status("s")["delivered"] < sum(written.values()) - 100
    return written


def assert_no_gap(records, written, event_of):
    first_seen, partitions = defaultdict(dict), defaultdict(set)
    for record in records:
        writer, n = event_of(record)
        first_seen[writer].setdefault(n)
        partitions[writer].add((record.key, record.partition))
    for writer, count in written.items():
        assert list(first_seen[writer]) == list(range(1, count + 1))
        assert len(partitions[writer]) == 1


def test_an_outbox_whose_rows_are_deleted_at_once(db, kafka, make_connector):
    kind = uuid.uuid4().hex
    topic = kafka.create_topic(f"outbox.event.{kind}", partitions=7)
    db.execute("""CREATE TABLE o (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text NOT NULL,
                                  aggregateid text NOT NULL, payload jsonb)""")
    router = outbox_router({"table.expand.json.payload": True})
    tables = {"table.include.list": "public.o", "publication.autocreate.mode": "all_tables"}  # the default
    written = cut_over(
        db,
        kafka,
        make_connector(tables | router | WITHOUT_SCHEMAS, aside=False),
        f"""INSERT INTO o VALUES (DEFAULT, '{kind}', {{writer}}, jsonb_build_object('n', {{n}}));
            DELETE FROM o WHERE aggregateid = '{{writer}}'""",
        "SELECT outbox.register_table('o', key_column => 'aggregateid', type_column => 'aggregatetype')",
        options={"compat": "debezium", "expand_payload": True},
    )
    records = kafka.read_all(topic)
    assert_no_gap(records, written, lambda record: (int(record.key.strip(b'"')), record.json()["n"]))
    copies = {(record.headers["id"], record.key, record.value) for record in records}
    assert len(copies) == sum(written.values())


@pytest.mark.thorough
def test_a_table_of_register_cdc(db, kafka, make_connector):
    prefix = uuid.uuid4().hex
    topic = kafka.create_topic(f"{prefix}.public.counters", partitions=7)
    db.execute("CREATE TABLE counters (writer int PRIMARY KEY, n int)")
    shared = {"topic.prefix": prefix}
    written = cut_over(
        db,
        kafka,
        make_connector({"table.include.list": "public.counters"} | shared, aside=False),
        "INSERT INTO counters VALUES ({writer}, {n}) ON CONFLICT (writer) DO UPDATE SET n = {n}",
        "SELECT outbox.register_cdc('counters', 'counter')",
        format="debezium",
        options=shared,
    )
    records = kafka.read_all(topic)
    assert_no_gap(records, written, lambda record: record.json()["payload"]["after"].values())
    assert {record.json()["payload"]["op"] for record in records} == {"c", "u"}
