"""The kafka sink against real brokers that answer oddly: what it calls delivered is stored, and in order."""

import random
from collections import defaultdict

import pytest
from confluent_kafka import KafkaError

from harness.kafka import Kafka
from harness.proxies.kafka_proxy import (
    BlackHole,
    DelayReply,
    DropReply,
    FailAfterStoring,
    HalfClose,
    KafkaProxy,
    Refuse,
)
from harness.sender import Sender, check
from harness.stalling import emit_bulk, wait_for_error
from harness.streams import call, emit_numbers
from harness.waiting import wait_until

SLOW_REFUSAL = Refuse(KafkaError.NOT_ENOUGH_REPLICAS, after=0.15)


@pytest.fixture(scope="module")
def kafka(kafka_available):
    with Kafka(2, properties={"producer.id.expiration.check.interval.ms": 100}) as cluster:
        yield cluster


@pytest.fixture
def proxy(kafka):
    with KafkaProxy(kafka) as running:
        yield running


def connect(proxy, options=None):
    quick = {
        "retry.backoff.ms": 10,
        "reconnect.backoff.ms": 10,
        "topic.metadata.refresh.fast.interval.ms": 10,
    }
    return Sender("kafka", {"bootstrap.servers": proxy.bootstrap} | quick | (options or {}))


@pytest.fixture
def sender(proxy):
    with connect(proxy) as running:
        yield running
        assert running.stderr == ""


def message(sender, topic, **fields):
    return sender.message(str(sender.last_number + 1), topic=topic, **{"key": "k"} | fields)


def send(sender, topic, **fields):
    sender.write([message(sender, topic, **fields)])


def deliver(sender, topic, **fields):
    send(sender, topic, **fields)
    sender.wait_for_delivery()


def send_one_behind_a_refused_one(proxy, sender, topic, **fields):
    proxy.inject(SLOW_REFUSAL)
    send(sender, topic, **fields)
    sender.wait(lambda: not proxy.pending)
    deliver(sender, topic, **fields)


def add_a_partition(kafka, proxy, sender, topic):
    """Returns once the sender's library has heard of it."""
    kafka.add_partitions(topic, 2)
    answers = proxy.metadata_answers
    sender.wait(lambda: proxy.metadata_answers >= answers + 3)


def stored(kafka, topic):
    """Every copy, sorted, after checking the order of each key's within its partition."""
    lanes = defaultdict(list)
    for record in kafka.scan(topic):
        lanes[record.partition, record.key].append(record.json())
    for lane in lanes.values():
        assert lane == sorted(lane)
    return sorted(number for lane in lanes.values() for number in lane)


def everything(sender):
    return list(range(1, sender.last_number + 1))


def test_a_refused_first_batch_of_a_partition_is_not_passed(kafka, proxy, sender):
    topic = kafka.create_topic(partitions=50)
    deliver(sender, topic, partition=0)
    for partition in range(1, 6):
        send_one_behind_a_refused_one(proxy, sender, topic, partition=partition)
    assert stored(kafka, topic) == everything(sender)


def test_a_refused_first_batch_of_an_added_partition_is_not_passed(kafka, proxy):
    topic = kafka.create_topic()
    with connect(proxy, {"topic.metadata.refresh.interval.ms": 200}) as sender:
        deliver(sender, topic)
        add_a_partition(kafka, proxy, sender, topic)
        send_one_behind_a_refused_one(proxy, sender, topic, partition=1)
    assert stored(kafka, topic) == everything(sender)


def test_a_refused_batch_is_not_passed_once_the_broker_has_forgotten_the_producer(kafka, proxy, sender):
    topic = kafka.create_topic(config={"retention.ms": -1})
    # A producer's state expires by the timestamp of its last record.
    deliver(sender, topic, timestamp=1000)
    sender.wait(lambda: not kafka.remembers_producers(topic, 0))
    send_one_behind_a_refused_one(proxy, sender, topic)
    assert stored(kafka, topic) == everything(sender)


def test_a_rejected_first_batch_is_not_passed(kafka, proxy, sender):
    topic = kafka.create_topic(partitions=2, config={"cleanup.policy": "compact"})
    deliver(sender, topic, partition=0)
    proxy.inject(Refuse(KafkaError.INVALID_RECORD, after=0.15))
    send(sender, topic, partition=1)
    sender.wait(lambda: not proxy.pending)
    deliver(sender, topic, partition=1)
    assert (stored(kafka, topic), sender.rejected) == (everything(sender), [])


def test_no_event_of_its_partition_passes_a_held_one(kafka, proxy, sender):
    topic = kafka.create_topic(partitions=2, config={"max.message.bytes": 1000})
    deliver(sender, topic, partition=0)
    proxy.round_trip = 0.1
    sender.send("2" + " " * 2000, topic=topic, key="k", partition=1, hold=True)
    sender.wait(lambda: proxy.produces == 2)
    send(sender, topic, partition=1, hold=True)
    sender.wait(lambda: sender.rejected)
    assert stored(kafka, topic) == [1]


def test_a_success_without_an_offset_is_not_believed(kafka, proxy, sender):
    topic = kafka.create_topic()
    proxy.inject(Refuse(KafkaError.DUPLICATE_SEQUENCE_NUMBER))
    sender.write([message(sender, topic) for _ in range(10)])
    sender.wait_for_delivery()
    assert stored(kafka, topic) == everything(sender)


def test_a_producer_that_the_broker_keeps_refusing_is_replaced(kafka, proxy, sender):
    """As it does after the epoch, which each rejection raises, has wrapped around."""
    topic = kafka.create_topic()
    worn_out = []

    def refuse_the_first_producer_seen(produce):
        worn_out.append(produce.batches[0].producer_id)
        return Refuse(KafkaError.INVALID_PRODUCER_EPOCH) if worn_out[-1] == worn_out[0] else None

    proxy.inject(Refuse(KafkaError.INVALID_RECORD))
    proxy.rule = refuse_the_first_producer_seen
    send(sender, topic)
    sender.wait_for_delivery(10)
    assert stored(kafka, topic) == [1]


def test_a_key_that_moves_to_an_added_partition_keeps_its_order(kafka, proxy):
    topic = kafka.create_topic()
    with connect(proxy, {"topic.metadata.refresh.interval.ms": 200}) as sender:
        deliver(sender, topic, key="other")
        error = KafkaError.NOT_ENOUGH_REPLICAS
        proxy.rule = lambda produce: Refuse(error) if produce.batches[0].partition == 0 else None
        send(sender, topic, key="1")
        sender.wait(lambda: proxy.applied)
        add_a_partition(kafka, proxy, sender, topic)
        send(sender, topic, key="1")
        sender.wait_for_heartbeats(2)
        error = KafkaError.UNKNOWN  # which the library does not retry
        sender.wait_for_delivery()
    assert [r.json() for r in kafka.scan(topic) if r.partition == 1] == [2, 3]


def test_a_topic_that_is_deleted_under_a_batch_condemns_no_event(kafka, proxy):
    topic = kafka.create_topic(partitions=2)
    options = {"topic.metadata.propagation.max.ms": 100, "allow.auto.create.topics": False}
    with connect(proxy, options) as sender:
        deliver(sender, topic, partition=1)
        # The event goes again as a suspect, whose rejection would be final.
        proxy.inject(Refuse(KafkaError.INVALID_RECORD))
        proxy.rule = lambda _: Refuse(KafkaError.UNKNOWN_TOPIC_OR_PART)
        send(sender, topic, partition=1)
        sender.wait(lambda: len(proxy.applied) > 1)
        # The brokers hear of this a little later, and would store the event until then. So the proxy goes on
        # answering as they will.
        kafka.delete_topic(topic)
        sender.wait(lambda: sender.rejected or "cannot write" in sender.outage)
        assert sender.rejected == []
        proxy.heal()
        kafka.create_topic(topic, partitions=2)
        sender.wait_for_delivery()
    assert stored(kafka, topic) == [2]


def test_a_forbidden_topic_holds_up_no_other(kafka, proxy, sender):
    forbidden, allowed = kafka.create_topic(), kafka.create_topic()
    refusal = Refuse(KafkaError.TOPIC_AUTHORIZATION_FAILED)
    proxy.rule = lambda produce: refusal if produce.batches[0].topic == forbidden else None
    send(sender, forbidden)
    sender.wait_for_outage(f'topic "{forbidden}"')
    for count in range(1, 21):
        send(sender, allowed)
        sender.wait(lambda count=count: len(sender.delivered) == count)
    proxy.heal()
    sender.wait_for_delivery()
    assert (stored(kafka, forbidden), stored(kafka, allowed)) == ([1], everything(sender)[1:])


def test_a_partition_has_one_batch_in_flight_and_partitions_do_not_wait_for_each_other(kafka, proxy, sender):
    topic = kafka.create_topic(partitions=4)
    deliver(sender, topic, partition=0)
    seen = []
    proxy.rule = lambda produce: seen.extend(produce.batches) or Refuse(KafkaError.NOT_ENOUGH_REPLICAS, 0.02)
    for _ in range(5):
        sender.write([message(sender, topic, partition=n % 4) for n in range(8)])
        target = len(seen) + 8
        sender.wait(lambda target=target: len(seen) >= target)
    assert {(b.partition, b.sequence, b.records) for b in seen} == {
        (0, 1, 2),
        (1, 0, 2),
        (2, 0, 2),
        (3, 0, 2),
    }
    proxy.heal()
    sender.wait_for_delivery()
    assert stored(kafka, topic) == everything(sender)


def test_linger_gathers_events_and_a_full_batch_does_not_wait(kafka, proxy):
    topic = kafka.create_topic()
    sizes = []
    proxy.rule = lambda produce: sizes.append(produce.batches[0].records)
    with connect(proxy, {"linger.ms": 600_000, "batch.num.messages": 10}) as sender:
        sender.write([message(sender, topic) for _ in range(25)])
        sender.wait(lambda: len(sizes) == 2)
        sender.write([message(sender, topic) for _ in range(5)])
        sender.wait_for_delivery()
    assert sizes == [10, 10, 10]


def test_every_event_is_stored_once_and_in_order_whatever_happens_to_the_answers(kafka, proxy, sender):
    topic = kafka.create_topic(partitions=20)
    faults = [
        Refuse(KafkaError.NOT_ENOUGH_REPLICAS, after=0.03),
        Refuse(KafkaError.NOT_LEADER_FOR_PARTITION),
        Refuse(KafkaError.REQUEST_TIMED_OUT, after=0.03),
        FailAfterStoring(KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND),
        DelayReply(0.05),
        DropReply(),
        BlackHole(0.1),
        HalfClose(),
    ]
    chance = random.Random(1)
    deliver(sender, topic)
    proxy.round_trip = 0.002
    for fault in faults * 3:
        proxy.inject(fault, None, None)
        while proxy.pending:
            produces = proxy.produces
            sender.write([message(sender, topic, key=str(chance.randrange(30))) for _ in range(3)])
            sender.wait(lambda produces=produces: proxy.produces > produces)
    sender.wait_for_delivery()
    assert (stored(kafka, topic), sender.rejected) == (everything(sender), [])


def test_leaders_move_under_batches_that_are_being_retried(kafka, proxy, sender):
    topic = kafka.create_topic(partitions=4)
    deliver(sender, topic)
    proxy.rule = lambda _: FailAfterStoring(KafkaError.REQUEST_TIMED_OUT)
    sender.write([message(sender, topic, key=str(n % 20)) for n in range(100)])
    kafka.move_leaders(topic)
    sender.write([message(sender, topic, key=str(n % 20)) for n in range(100)])
    proxy.heal()
    sender.wait_for_delivery()
    assert stored(kafka, topic) == everything(sender)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("retries", 2, 2147483647),
        ("message.send.max.retries", {"env": "RETRIES"}, "2147483647"),
        ("partitioner", "consistent_random", "consistent"),
        ("api.version.fallback.ms", 60000, 0),
    ],
)
def test_properties_that_weaken_order_are_refused(name, value, harmless):
    options = {"bootstrap.servers": "127.0.0.1:1"}
    error = check("kafka", options | {name: value})["error"]
    assert (name in error["message"], "leave it out" in error["hint"]) == (True, True)
    assert "error" not in check("kafka", options | {name: harmless})


@pytest.mark.parametrize("name", ["topic.acks", "topic.request.required.acks", "topic.partitioner"])
def test_a_topic_property_has_no_second_name(name):
    assert name in check("kafka", {"bootstrap.servers": "127.0.0.1:1", name: "1"})["error"]["message"]


def test_a_stored_sink_with_a_refused_property_waits_until_it_is_reset(db, kafka):
    topic = kafka.create_topic()
    call(db, "create_event_type", "e")
    call(db, "create_sink", "bus", "kafka", {"bootstrap.servers": kafka.bootstrap})
    db.execute("""UPDATE outbox._sinks SET options = options || '{"retries": 2}'""")  # as 0.1.0 allowed
    call(db, "create_stream", "s", "bus", "{*}", topic=topic)
    emit_numbers(db, "e", 1, 3)
    wait_for_error(db, "s", '"retries" cannot be "2"')
    assert kafka.count(topic) == 0
    db.execute("SELECT outbox.alter_sink('bus', reset => '{retries}')")
    db.wait_for_delivery("s")
    assert [record.json()["n"] for record in kafka.scan(topic)] == [1, 2, 3]


def test_a_missing_topic_is_named_and_holds_up_no_other(db, kafka):
    present = kafka.create_topic()
    missing = f"{present}-later"
    options = {
        "bootstrap.servers": kafka.bootstrap,
        "allow.auto.create.topics": False,
        "topic.metadata.propagation.max.ms": 100,
    }
    call(db, "create_sink", "bus", "kafka", options)
    for topic in (missing, present):
        call(db, "create_event_type", topic)
    call(db, "create_stream", "s", "bus", "{*}")
    db.wait_for_delivery("s")
    emit_numbers(db, missing, 1, 1)
    # These fill the stream's window, and all wait for the missing topic.
    waiting, others = emit_bulk(db, missing, 2), emit_bulk(db, present, 1000)

    assert [record.json()["n"] for record in kafka.consume(present, len(others), 60)] == others
    wait_for_error(db, "s", f'topic "{missing}"')
    first = wait_until(lambda: db.status("s")["blocked_event_id"])
    call(db, "skip_event", "s", first)
    wait_until(lambda: db.status("s")["blocked_event_id"] not in (None, first))
    kafka.create_topic(missing)
    db.wait_for_delivery("s", timeout=60)
    assert [record.json()["n"] for record in kafka.scan(missing)] == waiting
