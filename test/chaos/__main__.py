"""Injects faults under load, and exits with 1 if a guarantee is broken."""

import argparse
import json
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from chaos.faults import Strike
from chaos.run import Outcome, run
from chaos.schedule import Kind, kinds_named


def save(outcome: Outcome, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "servers.log").write_text("\n".join(outcome.logs))
    (folder / "report.md").write_text(f"{outcome.report}\n")
    tables: dict[str, Sequence[Any]] = {
        "faults": outcome.report.strikes,
        "gaps": outcome.report.gaps,
        "violations": outcome.report.violations,
        "ledger": outcome.ledger,
        **{f"arrivals-{stream}": arrivals for stream, arrivals in outcome.arrivals.items()},
    }
    for name, rows in tables.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(asdict(row), default=str) + "\n" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--faults", type=int, required=True)
    parser.add_argument("--evidence", type=Path, required=True, help="gets a folder for the seed")
    parser.add_argument("--only", default="", help="groups or kinds of faults, with spaces between")
    parser.add_argument("--without", default="", help="the same, to leave out")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error(f"FAULTS must be at least 1, not {arguments.faults}")
    try:
        kinds = (kinds_named(arguments.only.split()) or set(Kind)) - kinds_named(arguments.without.split())
    except ValueError as error:
        parser.error(str(error))
    if not kinds:
        parser.error("WITHOUT leaves no kind of fault")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    start = time.monotonic()

    def show_progress(number: int, _: Strike) -> None:
        if number % 25 == 0:
            print(f"{number:,} faults after {time.monotonic() - start:.0f} s", flush=True)

    print(f"make chaos SEED={arguments.seed} FAULTS={arguments.faults}", flush=True)
    outcome = run(arguments.seed, arguments.faults, kinds, show_progress)
    folder = arguments.evidence / f"seed-{arguments.seed}"
    save(outcome, folder)
    print(f"Took {time.monotonic() - start:.0f} s. The logs, the ledger and what arrived are in {folder}\n")
    print(outcome.report)
    return 0 if outcome.report.passed else 1


sys.exit(main())
