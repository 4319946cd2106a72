"""Takes turns between contenders, so that a noisy moment hits them alike, and prints the outcome."""

import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from harness.machine import program, run

# Runs once, checks its own result, and returns its figure.
Contender = Callable[[], float]
Outcome = TypeVar("Outcome")

RESULTS = Path("build/bench/results.json")


@dataclass(frozen=True)
class Options:
    events: int
    rounds: int
    receiver: Path

    @property
    def runs(self) -> int:
        """How often each contender is called: the first call warms up, and does not count."""
        return self.rounds + 1


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    server = run(program("postgres"), "--version").strip()
    return f"{server}, {len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}"


def require_all(what: str, arrived: int, options: Options) -> None:
    if arrived != options.events:
        raise SystemExit(f"{what}: {arrived:,} events instead of {options.events:,}")


def take_turns(contenders: Mapping[str, Callable[[], Outcome]], options: Options) -> dict[str, list[Outcome]]:
    """What each contender returned in each round. Every round starts with another one."""
    names = list(contenders)
    outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
    for turn in range(options.runs):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            outcome = contenders[name]()
            if turn > 0:
                outcomes[name].append(outcome)
    return outcomes


def report(
    title: str, unit: str, figures: Mapping[str, Sequence[float]], baseline: str | None = None
) -> None:
    """Prints a figure per round and contender, and stores it. A ratio is taken within each round."""
    print(f"\n{title}")
    for name, values in figures.items():
        line = f"  {name:<33}{_summary(values, unit):<46}"
        if baseline and name != baseline and all(figures[baseline]):
            ratios = [own / base for own, base in zip(values, figures[baseline], strict=True)]
            line += _summary(ratios, f"x {baseline}")
        print(line.rstrip(), flush=True)

    results = {**stored_results(), title: {"unit": unit, "figures": figures}}
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1))


def compare(
    title: str, unit: str, contenders: Mapping[str, Contender], options: Options, baseline: str | None = None
) -> None:
    report(title, unit, take_turns(contenders, options), baseline)


def stored_results() -> dict[str, Any]:
    """The latest of each report, by title."""
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def rounded(value: float) -> str:
    """About three digits, or the whole number."""
    return f"{value:,.{0 if abs(value) >= 100 or value == 0 else 1 if abs(value) >= 10 else 2}f}"


def _summary(values: Sequence[float], unit: str) -> str:
    return f"{rounded(median(values))} {unit} ({rounded(min(values))} to {rounded(max(values))})"
