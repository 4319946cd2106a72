"""A cluster that runs a released version, and whose files can be replaced by those under test."""

from __future__ import annotations

import os
import shutil
from functools import cache
from pathlib import Path

from harness.cluster import Cluster, Settings, server_version
from harness.database import Database
from harness.machine import ROOT, lasting_folder, program, run, run_as_server

RELEASES = [line.split()[0] for line in (ROOT / "control/updates/releases").read_text().splitlines()]


@cache
def _pg_config() -> str:
    return os.environ.get("PG_CONFIG") or run(ROOT / "scripts/find-server", server_version()).strip()


@cache
def release_bindir(version: str) -> Path:
    """The programs of a server that has `version` installed. The first call builds it from its commit."""
    environment = os.environ | {"PG_CONFIG": _pg_config()}
    return Path(run(ROOT / "scripts/build-release", version, env=environment).strip())


def _folders(bindir: Path) -> list[Path]:
    programs, libraries, shared = run(
        bindir / "pg_config", "--bindir", "--pkglibdir", "--sharedir"
    ).splitlines()
    return [Path(programs), Path(libraries), Path(shared) / "extension"]


@cache
def _private_bindir() -> Path:
    folder = lasting_folder()
    folder.chmod(0o755)
    run(ROOT / "scripts/stage", _pg_config(), folder)
    return (folder / "bin").resolve()


class ReleasedCluster(Cluster):
    """Runs a private copy of the server, at first with `version` of pg_outbox. One at a time per process."""

    def __init__(self, version: str, settings: Settings | None = None) -> None:
        self.bindir = _private_bindir()
        self._install(release_bindir(version))
        super().__init__(settings, plugins=["pg_outbox"])

    def install_new_files(self) -> None:
        """As a package manager does: a running server keeps the library that it has loaded."""
        self._install(program("pg_config").parent)

    def _install(self, bindir: Path) -> None:
        for source, target in zip(_folders(bindir), _folders(self.bindir), strict=True):
            for old in target.glob("pg_outbox*"):
                old.unlink()
            for new in source.glob("pg_outbox*"):
                shutil.copy(new, target)

    def _control(self, *arguments: object) -> None:
        command = [self.bindir / "pg_ctl", "--wait", "--silent", "--pgdata", self.data, *arguments]
        run_as_server(*command, env=self.server_env)


def catalog_differences(one: Database, other: Database) -> set[tuple[str, str]]:
    """The facts about the extension's objects that only one of the databases has, each with its object."""
    query = (Path(__file__).parent / "catalog.sql").read_text()
    return set(one.rows(query)) ^ set(other.rows(query))
