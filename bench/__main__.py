"""Runs the chosen measures, each on a cluster of its own."""

import argparse
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path

import bench
from bench import chart
from bench.contest import RESULTS, Options, describe_machine


def find_measures() -> dict[str, Callable[[Options], None]]:
    """Each module that has a `measure`, by its name."""
    names = [found.name for found in pkgutil.iter_modules(bench.__path__) if not found.name.startswith("_")]
    modules = {name: importlib.import_module(f"bench.{name}") for name in names}
    return {name: module.measure for name, module in modules.items() if hasattr(module, "measure")}


def main() -> None:
    measures = find_measures()
    parser = argparse.ArgumentParser(prog="make bench BENCH_ARGS=", description=__doc__)
    parser.add_argument(
        "measures", nargs="*", metavar="MEASURE", help=f"{', '.join(measures)} (default: all)"
    )
    parser.add_argument("--events", type=int, default=300_000, help="a multiple of 10 (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up (default: %(default)s)")
    parser.add_argument("--receiver", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(measures):
        parser.error(f"there is no measure {min(unknown)!r}; choose from {', '.join(measures)}")
    if arguments.events < 10 or arguments.events % 10 or arguments.rounds < 1:
        parser.error("--events must be a positive multiple of 10, and --rounds at least 1")

    options = Options(arguments.events, arguments.rounds, arguments.receiver)
    print(describe_machine())
    print(
        f"{options.events:,} events; medians of up to {options.rounds} interleaved rounds (lowest to highest)"
    )
    for name in arguments.measures or measures:
        measures[name](options)
    print(f"\nFigures are in {RESULTS}, and drawn in {chart.draw()}")


main()
