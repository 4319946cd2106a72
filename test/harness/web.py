"""A scriptable HTTP server on loopback: a webhook receiver, and the base of the broker stand-ins."""

import gzip
import json
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar

Server = TypeVar("Server", bound="Receiver")


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes  # without its gzip encoding
    client_port: int
    time: float = field(default_factory=time.monotonic)

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass
class Reply:
    status: int = 200
    body: object = b""  # anything but bytes is sent as JSON
    headers: Mapping[str, str] = field(default_factory=dict)


HANG_UP = Reply(0)  # closes the connection
SILENCE = Reply(-1)  # keeps it open, and never answers

# A function may return None to leave the request to the server's usual behaviour.
Step = Reply | Callable[[Request], Reply | None]


class Receiver:
    """Answers 204, unless `script` has a step left for the request or `rule` has something to say."""

    def __init__(self, tls: ssl.SSLContext | None = None, port: int = 0) -> None:
        self.requests: list[Request] = []
        self.accepted: list[Request] = []  # those answered with a 2xx
        self.script: deque[Step] = deque()
        self.rule: Step | None = None
        self.closing = threading.Event()
        self._server = _Server(self, tls, port)
        self.port = self._server.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self: Server) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request: Request) -> Reply:
        return self.scripted(request) or Reply(204)

    def scripted(self, request: Request) -> Reply | None:
        try:
            step: Step | None = self.script.popleft()
        except IndexError:
            step = self.rule
        return step(request) if callable(step) else step


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, receiver: Receiver, tls: ssl.SSLContext | None, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.receiver = receiver
        self.tls = tls

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with (
            suppress(OSError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as peer,
        ):
            _Handler(peer, client_address, self)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: _Server

    def do_POST(self) -> None:
        receiver = self.server.receiver
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size or receiver.closing.is_set():
            self.close_connection = True
            return
        if body and self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        request = Request(self.command, self.path, self.headers, body, self.client_address[1])
        receiver.requests.append(request)
        reply = receiver.answer(request)
        if 200 <= reply.status < 300:
            receiver.accepted.append(request)
        if reply is SILENCE:
            receiver.closing.wait()
        if reply.status > 0:
            self._send(reply)
        else:
            self.close_connection = True

    do_GET = do_OPTIONS = do_POST

    def _send(self, reply: Reply) -> None:
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": str(len(body)), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
