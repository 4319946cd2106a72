"""A catch-up into a slow webhook, of a large table and of a tenth. The relay's work is linear."""

import os
import time
from collections.abc import Iterator

from bench.soak.scale import MOST_CPU_RATIO, SETTINGS
from bench.usage import cpu_ticks
from harness.cluster import Cluster
from harness.streams import call
from harness.waiting import wait_until
from harness.web import Receiver, Request

ROWS = 2_000_000
ANSWER_SECONDS = 1.3
# Sending all would take too long. Reading the table again in every pass shows on a twentieth too.
SHARE_SENT = 20
LEAST_CPU_SECONDS = 0.1  # less cannot be told from noise


def check(percent: int) -> Iterator[str]:
    print(f"\nA catch-up into a webhook that answers after {ANSWER_SECONDS} s")
    print("        rows      events  wall s  relay CPU s", flush=True)
    rows = ROWS * percent // 100
    tenth, whole = _catch_up(rows // 10), _catch_up(rows)
    if whole > MOST_CPU_RATIO * max(tenth, LEAST_CPU_SECONDS):
        yield f"a slow catch-up of {rows:,} rows takes {whole:.1f} s of CPU time, and of a tenth {tenth:.1f}"


def _catch_up(rows: int) -> float:
    """The relay's CPU seconds until its share of the rows has been answered."""
    answered: list[int] = []

    def answer_slowly(request: Request) -> None:
        time.sleep(ANSWER_SECONDS)
        answered.append(len(request.json()))

    with Cluster(SETTINGS) as cluster, Receiver() as hook:
        hook.rule = answer_slowly
        db = cluster.create_database()
        call(db, "create_event_type", "e")
        db.execute(
            "INSERT INTO e_outbox (key, payload) SELECT n, to_json(n) FROM generate_series(1, %s) n",
            [rows],
        )
        call(db, "create_sink", "hook", "http", {"url": hook.url, "batch": True})
        start = time.monotonic()
        call(db, "create_stream", "s", "hook", "{*}")
        relay = wait_until(lambda: db.status("s")["relay_pid"])
        wait_until(lambda: sum(answered) >= rows // SHARE_SENT, 60 + rows / 1000, lambda: db.status("s"))
        seconds = cpu_ticks(relay) / os.sysconf("SC_CLK_TCK")
        print(f"  {rows:>10,}{sum(answered):>12,}{time.monotonic() - start:8.1f}{seconds:13.2f}", flush=True)
        return seconds
