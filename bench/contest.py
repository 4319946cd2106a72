"""Takes turns between contenders, so that a noisy moment hits them alike, and prints the outcome."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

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
    for run in range(options.runs):
        first = run % len(names)
        for name in names[first:] + names[:first]:
            figure = contenders[name]()
            if run > 0:
                figures[name].append(figure)

    for name in names:
        line = f"  {name:<22}{_summary(figures[name], ',.0f', unit):<46}"
        if baseline and name != baseline:
            ratios = [own / base for own, base in zip(figures[name], figures[baseline], strict=True)]
            line += _summary(ratios, ".2f", f"x {baseline}")
        print(line.rstrip(), flush=True)


def _summary(values: Sequence[float], style: str, unit: str) -> str:
    return f"{median(values):{style}} {unit} ({min(values):{style}} to {max(values):{style}})"
