"""`pg_outbox serve`, and the programs that read it."""

from __future__ import annotations

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from http.client import HTTPConnection
from typing import Any

from harness import machine


def client_environment() -> dict[str, str]:
    """Out of reach of PG* variables that name a real cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")}


class Monitor:
    """`with Monitor("-d", dsn) as monitor` serves on a free loopback port."""

    def __init__(self, *arguments: str, interval: float = 0.2) -> None:
        program = machine.program("pg_outbox")
        command = [str(program), "serve", "--listen=127.0.0.1:0", f"--interval={interval}", *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=client_environment())
        assert self.process.stdout
        self.url = self.process.stdout.readline().removeprefix("Listening on ").strip()
        self.address = self.url.removeprefix("http://").rstrip("/")

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.communicate(timeout=30)
        assert self.process.returncode == 0

    def request(self, path: str, method: str = "GET", **headers: str) -> tuple[int, str]:
        connection = HTTPConnection(self.address, timeout=30)
        try:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        finally:
            connection.close()

    def state(self) -> Any:
        return json.loads(self.request("/state")[1])


def find_chromium() -> str | None:
    return os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


def browse(url: str, *options: str) -> str:
    """The page's DOM once its script has run. Only loopback can be reached."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        return machine.run(
            find_chromium(),
            *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            *(f"--user-data-dir={profile}", "--virtual-time-budget=900", "--dump-dom", *options, url),
            timeout=120,
        )


def text_of_page(page: str) -> str:
    """What a reader sees of the result of `browse`."""
    return html.unescape(re.sub(r'(?s)<(script|style)>.*?</\1>|<(?:[^>"]|"[^"]*")*>', "", page))
