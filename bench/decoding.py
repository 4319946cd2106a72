"""How fast each output plugin turns the same WAL into messages, through the SQL slot functions."""

import time
from functools import partial
from typing import NamedTuple

from bench.contest import Options, report, require_all, take_turns
from bench.workload import load_orders, order_database
from harness.database import Database

PEEK = "pg_logical_slot_peek_binary_changes(%s, NULL, NULL, VARIADIC %s::text[])"
# The slot functions collect their output first, and must not spill it to disk.
SETTINGS = {"work_mem": "2000MB"}


class Plugin(NamedTuple):
    library: str  # also the name of its slot
    options: list[str]
    is_event: str | None = "true"  # of a message; the empty plugin tells its count in a notice


OURS = Plugin("pg_outbox", ["format", "nakadi"])
PGOUTPUT = Plugin("pgoutput", ["proto_version", "1", "publication_names", "orders"], "get_byte(data, 0) = 73")
WAL2JSON = Plugin(
    "wal2json", ["format-version", "2", "include-transaction", "false", "add-tables", "public.order_outbox"]
)
EMPTY = Plugin("bench_empty", [], None)


def create_slot(db: Database, library: str) -> None:
    db.execute("SELECT pg_create_logical_replication_slot(%s, %s)", [library, library])


def decode(db: Database, plugin: Plugin, options: Options) -> float:
    query = f"SELECT count(*) FILTER (WHERE {plugin.is_event or 'false'}) FROM {PEEK}"
    start = time.perf_counter()
    decoded = db.value(query, [plugin.library, plugin.options])
    seconds = time.perf_counter() - start
    require_all(plugin.library, decoded if plugin.is_event else int(db.notices[-1].split()[-1]), options)
    return options.events / seconds


def is_installed(db: Database, library: str) -> bool:
    query = "SELECT (pg_stat_file(setting || %s, true)).size FROM pg_config WHERE name = 'PKGLIBDIR'"
    return db.value(query, [f"/{library}.so"]) is not None


def compare_plugins(title: str, options: Options, env: dict[str, str]) -> None:
    libraries = [plugin.library for plugin in (OURS, PGOUTPUT, WAL2JSON, EMPTY)]
    with order_database(SETTINGS, plugins=libraries, env=env) as db:
        installed = [library for library in libraries if is_installed(db, library)]
        for library in installed:
            create_slot(db, library)
        load_orders(db, options.events)
        size = db.value(f"SELECT avg(length(data))::int FROM {PEEK}", [OURS.library, OURS.options])
        plugins = {
            "pg_outbox (nakadi)": OURS,
            "pg_outbox (debezium)": Plugin(OURS.library, ["format", "debezium"]),
            "pg_outbox (debezium, no schema)": Plugin(
                OURS.library, ["format", "debezium", "schema", "false"]
            ),
            "pgoutput": PGOUTPUT,
            "wal2json (format 2)": WAL2JSON,
            "no work, no output": EMPTY,
            "no work, as many bytes": Plugin(EMPTY.library, ["bytes", str(size)]),
        }
        contenders = {
            name: partial(decode, db, plugin, options)
            for name, plugin in plugins.items()
            if plugin.library in installed
        }
        rates = take_turns(contenders, options)
    report(title, "events/s", rates, baseline="pgoutput")
    if "wal2json (format 2)" in rates:
        ours = {name: own for name, own in rates.items() if name.startswith(("pg_outbox", "wal2json"))}
        report(f"{title}, beside wal2json", "events/s", ours, baseline="wal2json (format 2)")


def measure(options: Options) -> None:
    compare_plugins("Decoding", options, {})
    # Otherwise every call has the kernel clear new pages for its result, which no plugin can help.
    compare_plugins(
        "Decoding into memory that is kept",
        options,
        {"MALLOC_TRIM_THRESHOLD_": str(4 << 30), "MALLOC_MMAP_MAX_": "0"},
    )
