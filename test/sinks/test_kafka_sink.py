"""The kafka sink against a real broker, through a real sender."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

from harness.machine import ROOT, run
from harness.sender import Sender


@pytest.fixture
def sender(kafka):
    with Sender("kafka", {"bootstrap.servers": kafka.bootstrap}) as running:
        yield running
        assert running.stderr == ""


def send_numbers(sender, topic, count, *, keys=10, padding=0, large=(), hold=False):
    """Each body is [number, padding]. The numbers in `large` get 200 kB."""
    first = sender.last_number + 1
    sender.write(
        sender.message(
            json.dumps([n, "x" * (200_000 if n in large else padding)]),
            topic=topic,
            key=str(n % keys),
            hold=hold,
        )
        for n in range(first, first + count)
    )


def stored_numbers(kafka, topic):
    """Sorted, after checking the order within each key."""
    by_key = defaultdict(list)
    for record in kafka.scan(topic):
        by_key[record.key].append(record.json()[0])
    for numbers in by_key.values():
        assert numbers == sorted(numbers)
    return sorted(n for numbers in by_key.values() for n in numbers)


def numbers(last, without=()):
    return [n for n in range(1, last + 1) if n not in without]


def test_keys_headers_and_bodies_arrive_as_they_are(kafka, sender):
    topic = kafka.create_topic()
    sender.send(b"\x00\xff", topic=topic, key="é", headers={"id": "1", "empty": "", "null": None})
    sender.send("", topic=topic, key="")
    sender.send(None, topic=topic, key="gone")
    sender.send("keyless", topic=topic)
    sender.wait_for_delivery()
    assert [(r.key, r.value, r.headers) for r in kafka.read_all(topic)] == [
        ("é".encode(), b"\x00\xff", {"id": b"1", "empty": b"", "null": None}),
        (b"", b"", {}),
        (b"gone", None, {}),
        (None, b"keyless", {}),
    ]


def test_keys_go_where_the_java_producer_puts_them(kafka, sender):
    ours, javas = (kafka.create_topic(partitions=12) for _ in range(2))
    keys = ["", "ключ", *map(str, range(100))]
    sender.write(sender.message("{}", topic=ours, key=key) for key in keys)
    producer = [ROOT / "scripts/kafka", "tool", "ConsoleProducer", "--bootstrap-server", kafka.bootstrap]
    lines = "".join(f"{key}\t{{}}\n" for key in keys)
    run(*producer, "--topic", javas, "--property", "parse.key=true", input=lines, encoding="utf-8")
    sender.wait_for_delivery()

    placed, expected = ({r.key: r.partition for r in kafka.consume(t, len(keys))} for t in (ours, javas))
    assert placed == expected
    assert len(set(placed.values())) == 12


@pytest.mark.parametrize("partitioner", ["murmur2", "consistent", "fnv1a", "fnv1a_random"])
def test_keys_go_where_librdkafka_puts_them(kafka, partitioner):
    ours, theirs = (kafka.create_topic(partitions=7) for _ in range(2))
    options = {"bootstrap.servers": kafka.bootstrap, "partitioner": partitioner}
    keys = ["", *map(str, range(30)), *([] if partitioner.endswith("_random") else [None])]
    producer = Producer(options)
    for key in keys:
        producer.produce(theirs, "{}", key)
    assert producer.flush(30) == 0
    with Sender("kafka", options) as sender:
        sender.write(sender.message("{}", topic=ours, key=key) for key in keys)
        sender.wait_for_delivery()
    placed, expected = ({r.key: r.partition for r in kafka.consume(t, len(keys))} for t in (ours, theirs))
    assert placed == expected


def test_events_without_a_key_are_spread(kafka, sender):
    topic = kafka.create_topic(partitions=3)
    for _ in range(60):
        sender.send("{}", topic=topic)
        sender.wait_for_delivery()
    assert {record.partition for record in kafka.scan(topic)} == {0, 1, 2}


def test_an_event_may_choose_its_partition_and_timestamp(kafka, sender):
    topic = kafka.create_topic(
        partitions=3, config={"retention.ms": -1, "message.timestamp.after.max.ms": 1000}
    )
    choices = [(2, 1000), (3, 1000), (0, 2000), (-1, 1000), (0, -1), (0, 2**50), (0, 3000), (3, None), (1, 1)]
    sender.write(sender.message("{}", topic=topic, key="k", partition=p, timestamp=t) for p, t in choices)
    sender.wait_for_answers()
    stored = sorted(kafka.read_all(topic), key=lambda r: (r.partition, r.offset))
    assert [(r.partition, r.timestamp) for r in stored] == [(0, 2000), (0, 3000), (1, 1), (2, 1000)]
    causes = {r.number: r.cause for r in sender.rejected}
    expected = {2: "lacks", 4: "negative", 5: "negative", 6: "INVALID_TIMESTAMP", 8: "lacks"}
    assert {n: word for n, word in expected.items() if word in causes[n]} == expected


def test_events_wait_in_order_for_a_partition_and_find_one_just_added(kafka, sender):
    topic = kafka.create_topic()
    admin = kafka.admin()
    sender.write(sender.message(str(n), topic=topic, key="k", partition=1, hold=True) for n in range(5))
    sender.wait(lambda: sender.rejected)
    admin.create_partitions([NewPartitions(topic, 2)])[topic].result(30)
    sender.wait_for_delivery()

    admin.create_partitions([NewPartitions(topic, 3)])[topic].result(30)
    sender.wait(lambda: len(admin.list_topics(topic).topics[topic].partitions) == 3)
    sender.write(sender.message(str(n), topic=topic, key="k", partition=2) for n in range(5, 10))
    sender.wait_for_delivery()
    stored = sorted(kafka.read_all(topic), key=lambda r: (r.partition, r.offset))
    assert [(r.partition, r.json()) for r in stored] == [(1 + n // 5, n) for n in range(10)]
    assert [r.number for r in sender.rejected] == [1]


def test_a_clean_stop_answers_all_that_was_stored(kafka, sender):
    topic = kafka.create_topic(partitions=3)
    send_numbers(sender, topic, 100)
    sender.wait_for_delivery()
    send_numbers(sender, topic, 10_000, padding=200)
    assert sender.finish() == 0
    assert stored_numbers(kafka, topic) == sorted(sender.delivered)


def test_of_a_rejected_batch_only_the_guilty_are_set_aside(kafka, sender):
    topic = kafka.create_topic(partitions=3, config={"max.message.bytes": 100_000})
    guilty = {7, 8, 1500, 2900}
    send_numbers(sender, topic, 3000, large=guilty)
    sender.wait_for_answers(60)
    assert {r.number for r in sender.rejected} == guilty
    assert stored_numbers(kafka, topic) == numbers(3000, without=guilty)


def test_batches_in_flight_do_not_pass_a_rejected_one(kafka):
    topic = kafka.create_topic(config={"cleanup.policy": "compact", "min.compaction.lag.ms": 3_600_000})
    with Sender("kafka", {"bootstrap.servers": kafka.bootstrap, "batch.size": 2000}) as sender:
        for _ in range(3):
            send_numbers(sender, topic, 500, keys=1)
            sender.send("a compacted topic needs a key", topic=topic)
        send_numbers(sender, topic, 500, keys=1)
        sender.wait_for_answers(60)
        assert [(r.number, "INVALID_RECORD" in r.cause) for r in sender.rejected] == [
            (n, True) for n in (501, 1002, 1503)
        ]
    assert stored_numbers(kafka, topic) == numbers(2003, without={501, 1002, 1503})


def test_a_topic_with_a_small_batch_limit_loses_nothing(kafka, sender):
    topic = kafka.create_topic(config={"max.message.bytes": 20_000})
    send_numbers(sender, topic, 3000, padding=2000)
    sender.wait_for_delivery(60)
    assert (stored_numbers(kafka, topic), sender.rejected) == (numbers(3000), [])


def test_the_topic_decides_what_is_too_large(kafka, sender):
    roomy, ordinary = kafka.create_topic(config={"max.message.bytes": 5_000_000}), kafka.create_topic()
    for topic in (roomy, ordinary):
        sender.write(sender.message("x" * size, topic=topic) for size in (1, 1_020_000, 3_000_000, 2))
    sender.wait_for_answers()
    assert [(r.number, "MSG_SIZE_TOO_LARGE" in r.cause) for r in sender.rejected] == [(7, True)]
    assert [kafka.count(roomy), kafka.count(ordinary)] == [4, 3]


def test_events_that_cannot_be_produced_are_rejected(kafka):
    topic = kafka.create_topic()
    with Sender("kafka", {"bootstrap.servers": kafka.bootstrap, "message.max.bytes": 100_000}) as sender:
        sender.send("private" * 20_000, topic=topic)
        sender.send("1", topic="no spaces")
        sender.send("2", topic=topic)
        sender.wait_for_answers()
    oversize, misnamed = sorted(sender.rejected, key=lambda r: r.number)
    assert "message.max.bytes" in oversize.cause
    assert ("topic name" in misnamed.cause, misnamed.detail) == (True, "no spaces")
    assert [r.value for r in kafka.read_all(topic)] == [b"2"]


def test_a_held_event_blocks_until_the_topic_takes_it(kafka, sender):
    topic = kafka.create_topic(config={"max.message.bytes": 100_000})
    send_numbers(sender, topic, 20, large={5}, hold=True)
    sender.wait(lambda: sender.rejected)
    sender.wait_for_heartbeats(2)
    assert stored_numbers(kafka, topic) == numbers(4)

    kafka.configure_topic(topic, {"max.message.bytes": 1_000_000})
    sender.wait_for_delivery()
    assert (stored_numbers(kafka, topic), [r.number for r in sender.rejected]) == (numbers(20), [5])


def test_a_missing_topic_is_an_outage_for_that_topic_only(kafka):
    present = kafka.create_topic()
    missing = f"{present}-later"
    options = {"bootstrap.servers": kafka.bootstrap, "allow.auto.create.topics": False}
    with Sender("kafka", options) as sender:
        send_numbers(sender, missing, 2500)
        sender.wait_for_outage(f'topic "{missing}"')
        other = sender.send("1", topic=present)
        sender.wait(lambda: sender.delivered == [other])
        kafka.create_topic(missing, partitions=2)
        sender.wait_for_delivery()
    assert (stored_numbers(kafka, missing), sender.rejected) == (numbers(2500), [])


def resident_kilobytes(sender):
    return int(Path(f"/proc/{sender.process.pid}/status").read_text().split("VmRSS:")[1].split()[0])


def processor_seconds(sender):
    fields = Path(f"/proc/{sender.process.pid}/stat").read_text().split(")")[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize(("fault", "repair"), [("freeze", "thaw"), ("kill", "start")])
def test_a_lost_broker_is_an_outage_that_neither_grows_nor_spins(kafka, sender, fault, repair):
    topic = kafka.create_topic(partitions=3)
    send_numbers(sender, topic, 100)
    sender.wait_for_delivery()
    sender.causes.clear()
    getattr(kafka, fault)()
    try:
        send_numbers(sender, topic, 20_000, padding=200)
        sender.wait_for_outage("Kafka", timeout=10)
        memory, processor = resident_kilobytes(sender), processor_seconds(sender)
        sender.wait_for_heartbeats(2)
        assert resident_kilobytes(sender) < memory + 2000
        assert processor_seconds(sender) < processor + 0.3
    finally:
        getattr(kafka, repair)()
    sender.wait_for_delivery(60)
    assert (stored_numbers(kafka, topic), sender.rejected) == (numbers(20_100), [])
