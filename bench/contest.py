"""Takes turns between contenders, so that a noisy moment hits them alike, and prints the outcome."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness.machine import program, run

# Runs once, checks its own result, and returns its figure.
Contender = Callable[[], float]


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


def compare(
    title: str, unit: str, contenders: Mapping[str, Contender], options: Options, baseline: str | None = None
) -> None:
    """A ratio to `baseline` is taken within each round."""
    print(f"\n{title}", flush=True)
    names = list(contenders)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(options.runs):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            figure = contenders[name]()
            if turn > 0:
                figures[name].append(figure)

    for name in names:
        line = f"  {name:<22}{_summary(figures[name], ',.0f', unit):<46}"
        if baseline and name != baseline:
            ratios = [own / base for own, base in zip(figures[name], figures[baseline], strict=True)]
            line += _summary(ratios, ".2f", f"x {baseline}")
        print(line.rstrip(), flush=True)


def _summary(values: Sequence[float], style: str, unit: str) -> str:
    return f"{median(values):{style}} {unit} ({min(values):{style}} to {max(values):{style}})"
