"""Partitions whose leader is missing, or not connected yet."""

import time

from harness.mock_kafka import MockKafka
from harness.sender import Sender
from harness.waiting import wait_until


def test_partitions_without_a_leader_do_not_hold_up_the_others():
    with MockKafka() as kafka:
        kafka.add_topic("topic", 30)
        with Sender("kafka", {"bootstrap.servers": kafka.bootstrap}) as sender:
            sender.write(sender.message("1", partition=n) for n in range(30))
            sender.wait_for_delivery()
            for partition in range(6):
                kafka.set_leader("topic", partition, -1)
            sender.write(sender.message("1", partition=n) for n in range(6))
            sender.wait_for_outage()
            sender.write(sender.message("1", partition=n) for n in range(6, 30))
            wait_until(lambda: len(sender.delivered) == 30 + 24)


def test_the_first_batch_for_a_broker_does_not_wait_for_its_idle_thread():
    brokers = range(1, 9)
    with MockKafka(len(brokers)) as kafka:
        for broker in brokers:
            kafka.add_topic(f"t{broker}")
            kafka.set_leader(f"t{broker}", 0, broker)
        with Sender("kafka", {"bootstrap.servers": kafka.bootstrap.split(",")[0]}) as sender:
            seconds = []
            for broker in brokers:
                start = time.monotonic()
                sender.write(sender.message("1", key="k", topic=f"t{broker}") for _ in range(5))
                sender.wait_for_delivery()
                seconds.append(time.monotonic() - start)
    # An idle thread looks once a second. One slow batch is allowed, for a busy machine.
    assert sorted(seconds)[-2] < 0.5, seconds
