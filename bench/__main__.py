"""Runs the chosen measures, each on a cluster of its own."""

import argparse
from collections.abc import Callable
from pathlib import Path

from bench import decoding, http_drain, kafka_drain
from bench.contest import Options, describe_machine

MEASURES: dict[str, Callable[[Options], None]] = {
    "decoding": decoding.measure,
    "kafka": kafka_drain.measure,
    "http": http_drain.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench BENCH_ARGS=", description=__doc__)
    parser.add_argument(
        "measures", nargs="*", metavar="MEASURE", help=f"{', '.join(MEASURES)} (default: all)"
    )
    parser.add_argument("--events", type=int, default=300_000, help="a multiple of 10 (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up (default: %(default)s)")
    parser.add_argument("--receiver", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"there is no measure {min(unknown)!r}; choose from {', '.join(MEASURES)}")
    if arguments.events < 10 or arguments.events % 10 or arguments.rounds < 1:
        parser.error("--events must be a positive multiple of 10, and --rounds at least 1")

    options = Options(arguments.events, arguments.rounds, arguments.receiver)
    print(describe_machine())
    print(f"{options.events:,} events; medians of {options.rounds} interleaved rounds (lowest to highest)")
    for name in arguments.measures or MEASURES:
        MEASURES[name](options)


main()
