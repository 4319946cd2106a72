"""How fast each output plugin turns the same WAL into messages, through the SQL slot functions."""

import time

from bench.contest import Contender, Options, compare, require_all
from bench.workload import load_orders, order_database
from harness.database import Database

# Per plugin: its label, its options, and which of its messages are events.
PLUGINS = {
    "pg_outbox": ("pg_outbox (nakadi)", ["format", "nakadi"], "true"),
    "pgoutput": ("pgoutput", ["proto_version", "1", "publication_names", "orders"], "get_byte(data, 0) = 73"),
    "wal2json": (
        "wal2json (format 2)",
        ["format-version", "2", "include-transaction", "false", "add-tables", "public.order_outbox"],
        "true",
    ),
}


def decoder(db: Database, plugin: str, options: Options) -> Contender:
    _, plugin_options, is_event = PLUGINS[plugin]
    db.execute("SELECT pg_create_logical_replication_slot(%s, %s)", [f"bench_{plugin}", plugin])
    query = f"""SELECT count(*) FILTER (WHERE {is_event})
                FROM pg_logical_slot_peek_binary_changes(%s, NULL, NULL, VARIADIC %s::text[])"""

    def decode() -> float:
        start = time.perf_counter()
        decoded = db.value(query, [f"bench_{plugin}", plugin_options])
        seconds = time.perf_counter() - start
        require_all(plugin, decoded, options)
        return options.events / seconds

    return decode


def is_installed(db: Database, plugin: str) -> bool:
    query = "SELECT (pg_stat_file(setting || %s, true)).size FROM pg_config WHERE name = 'PKGLIBDIR'"
    return db.value(query, [f"/{plugin}.so"]) is not None


def measure(options: Options) -> None:
    # The slot functions collect their output first, and must not spill it to disk.
    with order_database({"work_mem": "2000MB"}, plugins=["pg_outbox", "wal2json"]) as db:
        db.execute("CREATE PUBLICATION orders FOR TABLE order_outbox")
        contenders = {
            PLUGINS[name][0]: decoder(db, name, options) for name in PLUGINS if is_installed(db, name)
        }
        load_orders(db, options.events)
        compare("Decoding", "events/s", contenders, options, baseline="pgoutput")
