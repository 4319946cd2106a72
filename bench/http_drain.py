"""How fast the same backlog drains into each HTTP sink, against a receiver that does no work."""

import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from bench import kafka_drain
from bench.backlog import backlog_database, drain, paused_streams
from bench.contest import Contender, Options, compare, require_all
from bench.workload import load_orders
from harness.database import Database
from harness.machine import free_port


@contextmanager
def receiver(program: Path) -> Iterator[str]:
    """Runs receiver.cpp, and yields its address."""
    port = free_port()
    with subprocess.Popen([program, str(port)], stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise SystemExit("the receiver did not start")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def take_tally(address: str) -> tuple[int, int]:
    """The orders that the receiver has seen since the last call, and how many of them were distinct."""
    with closing(HTTPConnection(address)) as connection:
        connection.request("GET", "/tally")
        received, distinct = map(int, connection.getresponse().read().split())
    return received, distinct


def sinks(address: str) -> dict[str, tuple[str, dict[str, object]]]:
    """The kind and the options of each."""
    aws = {"region": "eu-central-1", "access_key_id": "dummy", "secret_access_key": "dummy"}
    return {
        "nakadi": ("nakadi", {"url": f"http://{address}"}),
        "http": ("http", {"url": f"http://{address}/events"}),
        "http_batch": ("http", {"url": f"http://{address}/events", "batch": True}),
        "sqs": ("sqs", {"queue_url": f"http://{address}/000000000000/orders", **aws}),
    }


def contender(db: Database, sink: str, address: str, options: Options) -> Contender:
    streams = paused_streams(db, sink, *sinks(address)[sink], options)

    def run() -> float:
        rate = drain(db, streams.pop(), options)
        received, distinct = take_tally(address)
        require_all(f"received by {sink}", received, options)
        require_all(f"distinct in {sink}", distinct, options)
        return rate

    return run


def measure(options: Options) -> None:
    with (
        receiver(options.receiver) as address,
        kafka_drain.broker() as kafka,
        backlog_database(len(sinks(address)) + 1, options) as db,
    ):
        contenders = {"kafka": kafka_drain.contender(db, kafka, options)}
        contenders |= {sink: contender(db, sink, address, options) for sink in sinks(address)}
        load_orders(db, options.events)
        compare("Draining a backlog over HTTP", "events/s", contenders, options, baseline="kafka")
