"""Running `pg_outbox apply`."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Any

from harness import machine
from harness.database import Database

EXAMPLES = Path(__file__).parents[2] / "examples" / "manifests"


def run_client(
    *arguments: object, env: dict[str, str] | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Without the caller's PG* variables, and without a terminal to ask for a password on."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    return subprocess.run(
        [machine.program("pg_outbox"), *map(str, arguments)],
        env=inherited | (env or {}),
        capture_output=True,
        encoding="utf-8",
        start_new_session=True,
        timeout=60,
        **options,
    )


def example(name: str, db: Database) -> str:
    return (EXAMPLES / name).read_text().replace("database: postgres", f"database: {db.name}")


class ManifestFile:
    """One file, which each run overwrites."""

    def __init__(self, db: Database, path: Path, *arguments: str) -> None:
        self.db = db
        self.path = path
        self.arguments = arguments
        self.warnings = ""

    def run(self, text: str | bytes, *arguments: str) -> subprocess.CompletedProcess[str]:
        self.path.write_bytes(text.encode() if isinstance(text, str) else text)
        return run_client("apply", "-d", self.db.dsn, "-f", self.path, *self.arguments, *arguments)

    def apply(self, text: str | bytes, *arguments: str) -> str:
        result = self.run(text, *arguments)
        assert result.returncode == 0, result.stderr
        self.warnings = result.stderr.replace(f"pg_outbox: warning: {self.path}:", "")
        return result.stdout

    def mistake(self, text: str | bytes, *arguments: str) -> str:
        """The error from its line number on. The run must change nothing."""
        before = configuration(self.db)
        result = self.run(text, *arguments)
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        assert configuration(self.db) == before
        return result.stderr.split(f"pg_outbox: error: {self.path}:")[1]


def configuration(db: Database) -> list[Any]:
    """Differs after any change, even one that stores the same values again."""
    return db.rows("""
        SELECT xmin::text, relation::text FROM outbox._outboxes
        UNION ALL SELECT xmin::text, name FROM outbox._streams
        UNION ALL SELECT xmin::text, source FROM outbox._declarations
        UNION ALL SELECT stored_query::text, outbox._publisher_settings(p)::text FROM outbox._publishers p
        ORDER BY 1, 2""")


def line_of(text: str, part: str) -> int:
    return text[: text.index(part)].count("\n") + 1
