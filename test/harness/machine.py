"""What throwaway servers need from the machine: programs, a user, folders and ports."""

import atexit
import json
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

# PostgreSQL refuses to run as root.
_SERVER_USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

_port_claims: list[socket.socket] = []


@cache
def program(name: str) -> Path:
    """A program of the private installation that `make stage` prepared."""
    bindir = os.environ.get("PG_OUTBOX_BINDIR") or min(ROOT.glob("build/pg*/bin"), default="build/bin")
    path = Path(bindir).resolve() / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run `make stage`")
    return path


def run(*command: object, **options: Any) -> str:
    """Run a command and return its output, which a failure quotes."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False, **options)
    if result.returncode != 0:
        raise RuntimeError(
            f"{' '.join(words)} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
        )
    return str(result.stdout)


def server_options(env: dict[str, str] | None = None) -> dict[str, Any]:
    """For `subprocess`: the server's user, out of reach of PG* variables that name a real cluster."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    options: dict[str, Any] = {"cwd": "/", "env": inherited | {"LC_ALL": "C"} | (env or {})}
    if _SERVER_USER:
        options |= {"user": _SERVER_USER.pw_uid, "group": _SERVER_USER.pw_gid, "extra_groups": []}
    return options


def run_as_server(*command: object, env: dict[str, str] | None = None) -> str:
    return run(*command, **server_options(env))


def give_to_server(path: Path) -> Path:
    if _SERVER_USER:
        shutil.chown(path, _SERVER_USER.pw_uid, _SERVER_USER.pw_gid)
    return path


def server_folder() -> Path:
    """A new folder that the server can write to, with a path short enough for a socket."""
    return give_to_server(Path(tempfile.mkdtemp(prefix="pg_outbox-", dir="/tmp")))


def lasting_folder() -> Path:
    """A `server_folder` that is removed when this process exits, after every server that may write to it."""
    folder = server_folder()
    atexit.register(shutil.rmtree, folder)
    return folder


def free_port() -> int:
    """A loopback port that stays ours until this process ends, even while nothing listens on it.

    It lies below the range that the kernel hands to clients, and other suites see our claim on it.
    """
    for port in random.SystemRandom().sample(range(20000, 32000), 1000):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0pg_outbox-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _port_claims.append(claim)
            return port
    raise RuntimeError("no free port on 127.0.0.1")


def json_lines(path: Path) -> list[Any]:
    """The complete lines of a file that may be missing, or still being written."""
    content = path.read_bytes() if path.exists() else b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]
