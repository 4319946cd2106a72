"""What capture() costs a writer, beside the latest release."""

from functools import partial

from bench.capture import IN_BULK, ONE_BY_ONE, TABLES, cost_per_row
from bench.contest import Options, report, take_turns
from bench.workload import order_database
from harness.releases import RELEASES


def measure(options: Options) -> None:
    rows = max(options.events // 3, 1)
    release = RELEASES[-1]
    # A sync per commit would hide what the triggers cost.
    settings = {"synchronous_commit": "off"}
    with order_database(settings, release=release) as old, order_database(settings) as new:
        for db in (old, new):
            db.execute("SELECT outbox.capture('orders_captured', 'order.changed')")
        # Both are set against the release's bare table, so a hook that slows every statement counts too.
        runs = {"bare": (old, "bare"), release: (old, "pg_outbox"), "pg_outbox": (new, "pg_outbox")}
        for how, statement in {"in bulk": IN_BULK, "a transaction each": ONE_BY_ONE}.items():
            contenders = {
                name: partial(cost_per_row, db, statement, *TABLES[table], rows)
                for name, (db, table) in runs.items()
            }
            times = {
                name: [cost.microseconds for cost in costs]
                for name, costs in take_turns(contenders, options).items()
            }
            bare = times.pop("bare")
            report(f"A captured insert, {how}", "µs", times, baseline=release)
            added = {
                name: [own - base for own, base in zip(values, bare, strict=True)]
                for name, values in times.items()
            }
            report(f"What capture adds, {how}", "µs", added, baseline=release)
