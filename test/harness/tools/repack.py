"""The real pg_repack, which rewrites a table beside its writers and then swaps the files."""

from __future__ import annotations

import fcntl
from functools import cache

from harness.database import Database
from harness.machine import ROOT, program, run


@cache
def why_unavailable() -> str | None:
    """Add pg_repack to the private server, or say why that cannot be done."""
    with program("postgres").open() as server:
        # Test processes share the installation.
        fcntl.flock(server, fcntl.LOCK_EX)
        try:
            run(ROOT / "scripts" / "add-pg-repack", program("postgres").parent)
        except RuntimeError as error:
            return str(error)
    return None


def repack(db: Database, *tables: str, options: tuple[str, ...] = ()) -> str:
    """Repack the tables, or else the whole database, and return what pg_repack printed."""
    if why_not := why_unavailable():
        raise RuntimeError(why_not)
    db.execute("CREATE EXTENSION IF NOT EXISTS pg_repack")
    server = [f"--host={db.cluster.folder}", f"--port={db.cluster.port}", f"--username={db.user}"]
    chosen = [f"--table={table}" for table in tables]
    return run(program("pg_repack"), *server, f"--dbname={db.name}", "--no-password", *options, *chosen)
