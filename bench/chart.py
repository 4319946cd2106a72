"""Draws the latest result of each measure."""

import textwrap
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import pyplot, ticker

from bench.contest import RESULTS, rounded, stored_results
from bench.scaling import BY_PAYLOAD, BY_STREAMS, BY_TRANSACTION

CHART = RESULTS.with_name("performance.svg")
OURS, OTHERS = "#1f6fb2", "#9aa5b1"
BARS = [
    "Decoding",
    "Draining a backlog into Kafka",
    "CPU per event while draining into Kafka",
    "Peak private memory while draining into Kafka",
    "The next event after a foreign transaction, started afterwards",
    "Time added to an insert, in bulk",
]
CURVES = [BY_PAYLOAD, BY_TRANSACTION, BY_STREAMS]


def spread(series: list[list[float]]) -> list[list[float]]:
    """From each median to its lowest and highest round."""
    return [[median(runs) - min(runs) for runs in series], [max(runs) - median(runs) for runs in series]]


def color(name: str) -> str:
    return OURS if name.startswith("pg_outbox") else OTHERS


def draw_bars(axes: Any, result: dict[str, Any]) -> None:
    names, series = list(result["figures"]), list(result["figures"].values())
    medians = [median(runs) for runs in series]
    bars = axes.barh(names, medians, xerr=spread(series), color=[color(name) for name in names], height=0.6)
    axes.bar_label(bars, [rounded(value) for value in medians], padding=3)
    axes.set(xlabel=result["unit"], xticks=[], xlim=(0, max(map(max, series)) * 1.35))
    axes.invert_yaxis()


def draw_curves(axes: Any, steps: dict[str, Any]) -> None:
    for name in next(iter(steps.values()))["figures"]:
        series = [result["figures"][name] for result in steps.values()]
        style = "o--" if "decoding" in name else "o-"
        medians = [median(runs) for runs in series]
        axes.errorbar(list(steps), medians, spread(series), fmt=style, color=color(name), label=name)
    axes.set(ylabel="events/s", yscale="log" if max(medians) > 20 * min(medians) else "linear")
    if axes.get_yscale() == "linear":
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.legend(frameon=False, loc="lower left", fontsize=7)


def draw() -> Path:
    results = stored_results()
    pyplot.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "pg_outbox"})
    figure, grid = pyplot.subplots(3, 3, figsize=(11, 7), layout="constrained", height_ratios=[2, 2, 3])
    for axes, title in zip(grid.flat, BARS + CURVES, strict=True):
        steps = {
            name.partition(": ")[2]: own for name, own in results.items() if name.startswith(f"{title}: ")
        }
        axes.set_title(textwrap.fill(title, 32), loc="left", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        if title in results:
            draw_bars(axes, results[title])
        elif steps:
            draw_curves(axes, steps)
        else:
            axes.set_visible(False)
    figure.savefig(CHART, metadata={"Date": None})
    return CHART
