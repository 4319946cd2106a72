"""Answers that look like a delivery or a rejection, and are neither."""

import os
import socket
import subprocess

import pytest

from harness.sender import Sender
from harness.sqs import Sqs
from harness.streams import call
from harness.web import Reply

SUCCESS = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        yield server


@pytest.fixture
def sender(listener):
    with Sender("http", {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/"}) as running:
        yield running


def read_until(peer, end):
    received = b""
    while end not in received:
        chunk = peer.recv(4096)
        assert chunk, received
        received += chunk


def test_a_second_reply_does_not_answer_the_next_request(listener, sender):
    sender.send("first")
    with listener.accept()[0] as peer:
        read_until(peer, b"first")
        peer.sendall(SUCCESS)
        sender.wait_for_delivery()
        peer.sendall(SUCCESS)
        sender.send("second")
        sender.wait(lambda: sender.heartbeats or 2 in sender.delivered)
        assert sender.delivered == [1]
    with listener.accept()[0] as peer:
        read_until(peer, b"second")
        peer.sendall(SUCCESS)
        sender.wait_for_delivery()


@pytest.mark.parametrize("reply", [b"HTTP/1.1 200 OK\r\nServer: a\r\n", b"HTTP/1.1 100 Continue\r\n\r\n"])
def test_an_unfinished_reply_is_none(listener, sender, reply):
    sender.send("event")
    with listener.accept()[0] as peer:
        read_until(peer, b"event")
        peer.sendall(reply)
    sender.wait(lambda: sender.causes or sender.delivered)
    assert not sender.delivered


def test_success_before_the_request_has_left_is_none(listener, sender):
    sender.send(b"x" * 30_000_000)
    with listener.accept()[0] as peer:
        read_until(peer, b"\r\n\r\n")
        peer.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
        sender.wait(lambda: sender.causes or sender.delivered)
    assert not sender.delivered and "whole request" in sender.causes[0]


def test_a_207_for_a_batch_does_not_say_which_events_were_taken(receiver):
    receiver.rule = lambda request: Reply(207) if 3 in request.json() else None
    with Sender("http", {"url": receiver.url, "batch": True}) as sender:
        sender.write(sender.message(str(n), key=str(n)) for n in range(1, 6))
        sender.wait(lambda: len(sender.delivered) >= 4)
        assert sorted(sender.delivered) == [1, 2, 4, 5] and not sender.rejected
        assert "part of the batch" in sender.wait(lambda: sender.failing.get(3))


@pytest.mark.parametrize(
    "page",
    [
        b"<html><head><title>400 The SSL certificate error</title></head></html>",
        b"Client sent an HTTP request to an HTTPS server.\n",
    ],
)
def test_a_gateway_that_refuses_the_connection_rejects_no_event(receiver, page):
    receiver.script.append(Reply(400, page))
    with Sender("http", {"url": receiver.url}) as sender:
        sender.send("{}")
        sender.wait_for_answers()
    assert sender.delivered == [1] and "client certificate" in sender.causes[0]


def test_a_fifo_queue_does_not_drop_a_replay(db):
    with Sqs() as sqs:
        queue = sqs.create_queue(fifo=True)
        call(db, "create_event_type", "t")
        call(db, "create_sink", "sink", "sqs", sqs.options(queue))
        call(db, "create_stream", "s", "sink", ["*"], format="payload")
        call(db, "emit", "t", {"n": 1}, key="k")
        for _ in range(2):
            db.wait_for_delivery("s")
            call(db, "replay", "s", "-infinity")
        db.wait_for_delivery("s")
        assert len(sqs.drain(queue)) == 3


# Each spoils the process's first sync.
SYNC_FAULTS = {
    "fails": "errno = EIO; return -1;",
    "deleted": 'return unlink(getenv("EVENTS"));',
    "emptied": "return ftruncate(file, 0);",
}


@pytest.mark.parametrize("fault", SYNC_FAULTS)
def test_a_line_that_is_gone_by_the_end_of_its_sync_is_written_again(tmp_path, fault):
    path, library = tmp_path / "events", tmp_path / "sync.so"
    source = f"""#include <errno.h>
        #include <stdlib.h>
        #include <unistd.h>
        static int calls;
        int fdatasync(int file) {{ if (calls++) return fsync(file); {SYNC_FAULTS[fault]} }}"""
    # The compiler must not load a sanitizer's runtime.
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), env=plain, check=True
    )
    options = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    env = {"LD_PRELOAD": str(library), "EVENTS": str(path), "ASAN_OPTIONS": options}
    with Sender("file", {"path": str(path)}, env=env) as sender:
        sender.send("1")
        sender.wait_for_delivery()
    assert path.read_text() == "1\n" and sender.causes[0]
