"""Real Patroni with etcd, all on loopback. `make test-patroni` installs both."""

from __future__ import annotations

import json
import secrets
import shutil
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from harness.database import Database
from harness.machine import (
    ROOT,
    free_port,
    give_to_server,
    program,
    run_as_server,
    server_folder,
    server_options,
)
from harness.waiting import wait_until

if TYPE_CHECKING:
    from harness.cluster import Cluster

TOOLS = ROOT / "build/patroni"
# What a test needs to be quick. 20 s is Patroni's shortest ttl.
BOOTSTRAP = {"ttl": 20, "loop_wait": 1, "retry_timeout": 9}
PARAMETERS = {"fsync": "off", "shared_buffers": "32MB", "log_line_prefix": "%m [%p] %b: "}

_PASSWORD = secrets.token_hex()
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _get(port: int, path: str) -> Any:
    """None while nothing answers there."""
    with suppress(OSError), _DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=5) as reply:
        return json.load(reply)
    return None


class Member:
    """A Patroni process and its server. It has what `Database` needs of a `Cluster`."""

    def __init__(self, name: str, etcd_port: int) -> None:
        self.name = name
        self.folder = server_folder()
        self.data = self.folder / "data"
        self.config = self.folder / "patroni.yml"
        self.log_path = self.folder / "patroni.log"
        self.port = free_port()
        self.api_port = free_port()
        self.incarnation = 0
        self._process: subprocess.Popen[bytes] | None = None
        api, server = f"127.0.0.1:{self.api_port}", f"127.0.0.1:{self.port}"
        config = {
            "scope": "test",
            "name": name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"host": f"127.0.0.1:{etcd_port}"},
            "watchdog": {"mode": "off"},
            "bootstrap": {"dcs": BOOTSTRAP, "initdb": [{"encoding": "UTF8"}, "no-locale", "no-sync"]},
            "postgresql": {
                "listen": server,
                "connect_address": server,
                "data_dir": str(self.data),
                "bin_dir": str(program("postgres").parent),
                "pgpass": str(self.folder / "pgpass"),
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
                "authentication": {
                    "superuser": {"username": "postgres", "password": _PASSWORD},
                    "replication": {"username": "replicator", "password": _PASSWORD},
                },
                "pg_hba": [
                    "local all all trust",
                    "host all all 127.0.0.1/32 scram-sha-256",
                    "host replication all 127.0.0.1/32 scram-sha-256",
                ],
                "parameters": PARAMETERS | {"unix_socket_directories": str(self.folder)},
            },
        }
        self.config.write_text(json.dumps(config))
        give_to_server(self.config)

    def start(self) -> None:
        command = [(TOOLS / "venv").resolve() / "bin/patroni", self.config]
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **server_options())

    def crash(self) -> None:
        """End Patroni and its server, with no word to the other members."""
        if self._process:
            self._process.kill()
            self._process.wait()
        # The server may be down already.
        with suppress(RuntimeError):
            run_as_server(program("pg_ctl"), "stop", "--mode=immediate", "--pgdata", self.data)

    def log(self) -> str:
        """Patroni's and the server's."""
        return self.log_path.read_text(errors="replace")

    def database(self, name: str = "postgres") -> Database:
        return Database(cast("Cluster", self), name)


class Patroni:
    """Two members. `with Patroni() as patroni` starts them, and destroys them afterwards."""

    def __init__(self) -> None:
        self._folder = server_folder()
        self._etcd_port = free_port()
        self.members = [Member(name, self._etcd_port) for name in ("one", "two")]

    def __enter__(self) -> Patroni:
        client, peer = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{free_port()}"
        options = {
            "data-dir": self._folder / "etcd",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        with (self._folder / "etcd.log").open("wb") as log:
            command = [str(TOOLS / "etcd"), *(f"--{name}={value}" for name, value in options.items())]
            self._etcd = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until(
                lambda: _get(self._etcd_port, "/health"), explain=(self._folder / "etcd.log").read_text
            )
            for member in self.members:
                member.start()
            self.wait_for_roles("replica")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for member in self.members:
            member.crash()
            shutil.rmtree(member.folder, ignore_errors=True)
        self._etcd.kill()
        self._etcd.wait()
        shutil.rmtree(self._folder)

    def control(self, *arguments: object) -> str:
        """Run patronictl."""
        patronictl = (TOOLS / "venv").resolve() / "bin/patronictl"
        return run_as_server(patronictl, "--config-file", self.members[0].config, *arguments)

    def edit_config(self, text: str) -> None:
        """Merge YAML or JSON into the cluster's configuration."""
        path: Path = self._folder / "change.yml"
        path.write_text(text)
        self.control("edit-config", "--force", "--quiet", "--apply", give_to_server(path))

    def listing(self) -> list[dict[str, Any]]:
        """The members, as the first that answers sees them."""
        answers = (_get(member.api_port, "/cluster") for member in self.members)
        return next((answer["members"] for answer in answers if answer), [])

    def wait_for_roles(self, standby_role: str = "sync_standby") -> tuple[Member, Member]:
        """Return the primary and the standby, once that is streaming."""

        def roles() -> tuple[Member, Member] | None:
            states = {entry["name"]: (entry["role"], entry["state"]) for entry in self.listing()}
            found = {states.get(member.name): member for member in self.members}
            primary, standby = found.get(("leader", "running")), found.get((standby_role, "streaming"))
            return (primary, standby) if primary and standby else None

        return wait_until(roles, 120, lambda: f"{self.listing()}\n{self.logs()}")

    def logs(self) -> str:
        lines = (
            f"{member.name}: {line}" for member in self.members for line in member.log().splitlines()[-400:]
        )
        return "\n".join(line for line in lines if "no action" not in line)
