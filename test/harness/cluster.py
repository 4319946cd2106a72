"""A throwaway PostgreSQL cluster with pg_outbox preloaded."""

from __future__ import annotations

import atexit
import itertools
import os
import re
import shutil
import signal
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

from psycopg import sql

from harness.database import Database
from harness.machine import (
    free_port,
    give_to_server,
    lasting_folder,
    program,
    run,
    run_as_server,
    server_folder,
)
from harness.waiting import wait_until

Settings = Mapping[str, object]

DEFAULT_SETTINGS: Settings = {
    "shared_preload_libraries": "pg_outbox",
    "wal_level": "logical",
    "listen_addresses": "127.0.0.1",
    "fsync": "off",
    "shared_buffers": "32MB",
    "max_worker_processes": 32,
    "max_replication_slots": 32,
    "max_prepared_transactions": 10,
    "timezone": "UTC",
    "log_line_prefix": "%m [%p] %b: ",
}

_CRASH = re.compile(
    r"^.*(?:was terminated by signal|terminating any other active server processes|PANIC:|TRAP:"
    r"|ERROR: AddressSanitizer|: runtime error: ).*$",
    re.MULTILINE,
)


@cache
def server_version() -> int:
    """The major version under test."""
    return int(re.findall(r"\d+", run(program("postgres"), "--version"))[0])


@cache
def _restricts_plugins() -> bool:
    return "\noutput_plugin_libraries\t" in run(program("postgres"), "--describe-config")


@cache
def _template(encoding: str) -> Path:
    folder = lasting_folder()
    options = ["--username=postgres", "--auth-local=trust", "--auth-host=scram-sha-256", "--no-locale"]
    run_as_server(program("initdb"), *options, "--no-sync", f"--encoding={encoding}", folder / "data")
    return folder / "data"


class Cluster:
    """Created stopped; `with Cluster() as cluster` starts it, and destroys it afterwards.

    A setting of None is left at the server's default. `plugins` are the output plugins that outside
    clients may use, on servers that restrict them. `env` is added to the server's environment.
    Connections through the socket in `folder` are trusted; those over TCP need a password.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        encoding: str = "UTF8",
        plugins: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        primary: Cluster | None = None,
    ) -> None:
        self.folder = server_folder()
        self.data = self.folder / "data"
        self.log_path = self.folder / "server.log"
        self.port = free_port()
        self.env = dict(env or {})
        self.incarnation = 0
        self.settings = {**DEFAULT_SETTINGS, **(settings or {})}
        if plugins and _restricts_plugins():
            self.settings["output_plugin_libraries"] = ", ".join(["pgoutput", "test_decoding", *plugins])
        self._standbys: list[Cluster] = []
        self._numbers = itertools.count(1)
        atexit.register(self.destroy)

        if primary:
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
            run_as_server(program("pg_basebackup"), *options, "-d", primary.database().dsn, "-D", self.data)
        else:
            run_as_server("cp", "-a", _template(encoding), self.data)
        self.log_path.touch()
        give_to_server(self.log_path)
        self.configure({})

    def __enter__(self) -> Cluster:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def configure(self, settings: Settings) -> None:
        """Change postgresql.conf, for the next reload or restart."""
        self.settings.update(settings)
        everything = self.settings | {"port": self.port, "unix_socket_directories": self.folder}
        values = {
            name: str(value).replace("'", "''") for name, value in everything.items() if value is not None
        }
        (self.data / "postgresql.conf").write_text("".join(f"{k} = '{v}'\n" for k, v in values.items()))

    @property
    def running(self) -> bool:
        return (self.data / "postmaster.pid").exists()

    @property
    def pid(self) -> int:
        return int((self.data / "postmaster.pid").read_text().split("\n")[0])

    @property
    def server_env(self) -> dict[str, str]:
        """What a program that starts the server must add to its environment."""
        preload = os.environ.get("PG_OUTBOX_PRELOAD")
        injection_points = {"PG_OUTBOX_INJECTION_POINTS": str(self.folder)}
        return injection_points | self.env | ({"LD_PRELOAD": preload} if preload else {})

    def _control(self, *arguments: object) -> None:
        command = [program("pg_ctl"), "--wait", "--silent", "--pgdata", self.data, *arguments]
        try:
            run_as_server(*command, env=self.server_env)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\n{self.log()[-4000:]}") from None

    def start(self) -> None:
        self._control("start", "--log", self.log_path)

    def stop(self, mode: str = "fast") -> None:
        self._control("stop", "--mode", mode)
        self.incarnation += 1

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def crash(self) -> None:
        """Kill a server process, and wait until the cluster has recovered. The log will show a crash."""
        with self.database() as admin:
            victim = admin.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
        start = len(self.log())
        os.kill(victim, signal.SIGKILL)
        self.wait_for_log("database system is ready to accept", start, timeout=60)
        self.incarnation += 1

    def reload(self, settings: Settings | None = None) -> None:
        """Apply `settings`, and wait until new sessions have them."""
        self.configure(settings or {})
        before = self._load_time()
        self._control("reload")
        wait_until(lambda: self._load_time() != before)

    def _load_time(self) -> object:
        with self.database() as session:
            return session.value("SELECT pg_conf_load_time()")

    def standby(self, settings: Settings | None = None) -> Cluster:
        """A running streaming standby, destroyed with this cluster."""
        standby = Cluster({**self.settings, **(settings or {})}, env=self.env, primary=self)
        self._standbys.append(standby)
        standby.start()
        return standby

    def backup(self, settings: Settings | None = None) -> Cluster:
        """A base backup that is no standby and has not started yet, destroyed with this cluster."""
        backup = Cluster({**self.settings, **(settings or {})}, env=self.env, primary=self)
        self._standbys.append(backup)
        (backup.data / "standby.signal").unlink()
        return backup

    def promote(self) -> None:
        self._control("promote")

    def follow(self, primary: Cluster) -> None:
        """Start this former primary as a standby."""
        (self.data / "standby.signal").touch()
        (self.data / "postgresql.auto.conf").write_text("")
        self.configure({"primary_conninfo": primary.database().dsn})
        self.start()

    def destroy(self) -> None:
        atexit.unregister(self.destroy)
        for standby in self._standbys:
            standby.destroy()
        if self.running:
            self.stop("immediate")
        shutil.rmtree(self.folder, ignore_errors=True)

    def log(self, start: int = 0) -> str:
        """The server's log, from an earlier `len(cluster.log())`."""
        return self.log_path.read_text(errors="replace")[start:]

    def wait_for_log(self, text: str, start: int = 0, timeout: float = 30) -> None:
        wait_until(
            lambda: text in self.log(start), timeout, lambda: f"no {text!r} in:\n{self.log(start)[-4000:]}"
        )

    def crashes(self, start: int = 0) -> list[str]:
        """The log lines that tell of a crash or a sanitizer's finding."""
        return _CRASH.findall(self.log(start))

    def database(self, name: str = "postgres", user: str = "postgres") -> Database:
        return Database(self, name, user)

    def create_database(self, name: str | None = None, *, encoding: str | None = None) -> Database:
        """A new database with the extension."""
        name = name or f"db{next(self._numbers)}"
        statement = sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name))
        if encoding:
            statement += sql.SQL(" TEMPLATE template0 ENCODING {}").format(encoding)
        with self.database() as admin:
            admin.execute(statement)
        database = self.database(name)
        database.execute("CREATE EXTENSION pg_outbox")
        return database

    def copy_database(self) -> Database:
        """A new database with the extension, from a template. Installing it takes five times as long."""
        name = f"db{next(self._numbers)}"
        with self.database() as admin:
            admin.execute(f"CREATE DATABASE {name} TEMPLATE {self._template_database}")
        return self.database(name)

    @cached_property
    def _template_database(self) -> str:
        self.create_database("template_outbox").close()
        with self.database() as admin:
            admin.execute("ALTER DATABASE template_outbox IS_TEMPLATE true ALLOW_CONNECTIONS false")
        return "template_outbox"
