"""What one Kafka batch per partition in flight costs, beside 0.1.0, which let librdkafka send five."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import quantiles
from unittest.mock import patch

from bench import kafka_latency
from bench.backlog import drain, paused_streams
from bench.contest import Contender, Options, compare, report, take_turns
from bench.kafka_drain import broker, check_and_delete, create_topic
from bench.workload import load_orders, order_database
from harness.database import Database
from harness.kafka import Kafka
from harness.machine import program
from harness.proxies.kafka_proxy import KafkaProxy
from harness.releases import release_bindir
from harness.streams import call

RELEASE = "0.1.0"
ROUND_TRIP = 0.01
# Events per second, and in one run, when latency is measured.
STEADY_RATE, STEADY_EVENTS = 500, 1000


@dataclass(frozen=True)
class Case:
    title: str
    bootstrap: str
    partitions: int
    rounds: int


@contextmanager
def programs_of_release() -> Iterator[None]:
    """Clusters that are started meanwhile run the release."""
    with patch.dict(os.environ, PG_OUTBOX_BINDIR=str(release_bindir(RELEASE))):
        program.cache_clear()
        yield
    program.cache_clear()


def contender(db: Database, kafka: Kafka, sink: str, case: Case, options: Options) -> Contender:
    options = replace(options, rounds=case.rounds)
    streams = paused_streams(db, sink, "kafka", {"bootstrap.servers": case.bootstrap}, options)

    def drain_next() -> float:
        stream = streams.pop()
        create_topic(kafka, stream, case.partitions)
        drain(db, stream, options)
        # By the broker's clock. Before and after the backlog, a relay reloads its settings for each of the
        # commits that made, resumed and paused the other runs' streams.
        return options.events / check_and_delete(kafka, stream, options)

    return drain_next


def compare_drains(
    databases: Mapping[str, Database], kafka: Kafka, cases: list[Case], options: Options
) -> None:
    contests = {
        case: {
            name: contender(db, kafka, f"case{number}_side{side}", case, options)
            for side, (name, db) in enumerate(databases.items())
        }
        for number, case in enumerate(cases)
    }
    for db in databases.values():
        load_orders(db, options.events)
    for case, contenders in contests.items():
        title = f"Draining into Kafka {case.title}"
        compare(title, "events/s", contenders, replace(options, rounds=case.rounds), baseline=RELEASE)


def compare_latencies(
    databases: Mapping[str, Database], kafka: Kafka, bootstrap: str, options: Options
) -> None:
    events = min(STEADY_EVENTS, options.events) // kafka_latency.WRITERS * kafka_latency.WRITERS
    contenders = {}
    for name, db in databases.items():
        call(db, "create_sink", "kafka", "kafka", {"bootstrap.servers": bootstrap})
        relay = partial(kafka_latency.pg_outbox, db)
        contenders[name] = partial(kafka_latency.latencies, db, kafka, relay, STEADY_RATE, events)
    runs = take_turns(contenders, options)
    for percentile in (50, 99):
        figures = {
            name: [quantiles(each, n=100, method="inclusive")[percentile - 1] for each in own]
            for name, own in runs.items()
        }
        title = f"Commit to consumer at {STEADY_RATE} events/s, with answers 10 ms late, p{percentile}"
        report(title, "ms", figures, baseline=RELEASE)


def measure(options: Options) -> None:
    # On loopback both sides are bound by the CPU, whose speed varies most.
    many, few = 2 * options.rounds + 1, min(options.rounds, 3)
    options = replace(options, rounds=few)
    with (
        broker() as kafka,
        KafkaProxy(kafka) as near,
        KafkaProxy(kafka, ROUND_TRIP) as far,
        ExitStack() as stack,
    ):
        cases = [
            Case("on loopback, 4 partitions", kafka.bootstrap, 4, many),
            Case("on loopback, 1 partition", kafka.bootstrap, 1, many),
            # The proxy's own ceiling, which the rates after it must stay below to mean anything.
            Case("through the proxy without delay, 4 partitions", near.bootstrap, 4, few),
            Case("at 10 ms round trip, 1 partition", far.bootstrap, 1, few),
            Case("at 10 ms round trip, 4 partitions", far.bootstrap, 4, few),
            Case("at 10 ms round trip, 50 partitions", far.bootstrap, 50, few),
        ]

        def database() -> AbstractContextManager[Database]:
            slots = sum(case.rounds + 1 for case in cases) + 1
            return order_database({"max_replication_slots": slots, "track_commit_timestamp": "on"})

        databases = {"pg_outbox": stack.enter_context(database())}
        with programs_of_release():
            databases[RELEASE] = stack.enter_context(database())
        compare_drains(databases, kafka, cases, options)
        compare_latencies(databases, kafka, far.bootstrap, options)
