"""Injects faults under load, and exits with 1 on anything worse than a duplicate."""

import argparse
import json
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from chaos.faults import Strike
from chaos.run import Outcome, run


def save(outcome: Outcome, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "servers.log").write_text("\n".join(outcome.logs))
    tables: dict[str, Sequence[object]] = {
        "faults": outcome.report.strikes,
        "ledger": outcome.ledger,
        "arrivals": outcome.arrivals,
    }
    for name, rows in tables.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(vars(row), default=str) + "\n" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--faults", type=int, required=True)
    parser.add_argument("--evidence", type=Path, required=True, help="gets a folder for the seed")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error(f"FAULTS must be at least 1, not {arguments.faults}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    start = time.monotonic()

    def show_progress(number: int, _: Strike) -> None:
        if number % 25 == 0:
            print(f"{number:,} faults after {time.monotonic() - start:.0f} s", flush=True)

    print(f"make chaos SEED={arguments.seed} FAULTS={arguments.faults}", flush=True)
    outcome = run(arguments.seed, arguments.faults, show_progress)
    folder = arguments.evidence / f"seed-{arguments.seed}"
    save(outcome, folder)
    print(f"Took {time.monotonic() - start:.0f} s. The logs, the ledger and what arrived are in {folder}\n")
    print(outcome.report)
    return 0 if outcome.report.passed else 1


sys.exit(main())
