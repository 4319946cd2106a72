"""The real PgBouncer, in transaction mode."""

from __future__ import annotations

import os
import shutil
import subprocess
from functools import cache

import psycopg

from harness import machine
from harness.database import Database
from harness.waiting import wait_until


@cache
def _found() -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [machine.ROOT / "scripts/find-pgbouncer"], capture_output=True, text=True, check=False
    )


def why_unavailable() -> str | None:
    return _found().stderr if _found().returncode else None


class PgBouncer:
    """`with PgBouncer(db) as pooler` has one server connection to `db`, which its clients take turns on."""

    def __init__(self, db: Database) -> None:
        self.folder = machine.server_folder()
        port = machine.free_port()
        self.dsn = psycopg.conninfo.make_conninfo(
            host=str(self.folder), port=port, dbname=db.name, user=db.user
        )
        (self.folder / "pgbouncer.ini").write_text(
            "[databases]\n"
            f"{db.name} = host={db.cluster.folder} port={db.cluster.port} user={db.user}\n"
            "[pgbouncer]\n"
            f"unix_socket_dir = {self.folder}\n"
            f"listen_port = {port}\n"
            "auth_type = any\n"
            "pool_mode = transaction\n"
            "default_pool_size = 1\n"
        )
        # Like the server, it refuses to run as root.
        user = ["--user=nobody"] if os.geteuid() == 0 else []
        self.process = subprocess.Popen([_found().stdout.strip(), *user, self.folder / "pgbouncer.ini"])

    def __enter__(self) -> PgBouncer:
        wait_until(lambda: self.process.poll() is not None or self._accepts())
        assert self.process.poll() is None, "PgBouncer did not start"
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)

    def _accepts(self) -> bool:
        return psycopg.pq.PGconn.ping(self.dsn.encode()) == psycopg.pq.Ping.OK
