"""How fast a WAL backlog, written while the stream was paused, drains into a real Kafka."""

import os

from bench.backlog import backlog_database, drain, paused_streams
from bench.contest import Contender, Options, compare, require_all
from bench.workload import load_orders
from harness.database import Database
from harness.kafka import Kafka


def broker() -> Kafka:
    # The default flags turn off the optimising compiler, for a quick start.
    os.environ.setdefault("KAFKA_JVM_FLAGS", "-Xms1g -Xmx1g")
    return Kafka()


def contender(db: Database, kafka: Kafka, options: Options) -> Contender:
    streams = paused_streams(db, "kafka", "kafka", {"bootstrap.servers": kafka.bootstrap}, options)

    def run() -> float:
        stream = streams.pop()
        kafka.create_topic(stream, partitions=4)
        rate = drain(db, stream, options)
        require_all("in Kafka", kafka.count(stream), options)
        orders = {record.json()["order_id"] for record in kafka.scan(stream, 30 + options.events / 1000)}
        require_all("distinct in Kafka", len(orders), options)
        return rate

    return run


def measure(options: Options) -> None:
    with broker() as kafka, backlog_database(1, options) as db:
        contenders = {"kafka": contender(db, kafka, options)}
        load_orders(db, options.events)
        compare("Draining a backlog into Kafka", "events/s", contenders, options)
