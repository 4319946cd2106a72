"""The file sink, through a real sender."""

import fcntl
import os
import resource
import time

import pytest

from harness.machine import json_lines
from harness.sender import Sender, check
from harness.waiting import wait_until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def sender(path):
    with Sender("file", {"path": str(path)}) as running:
        yield running
        assert running.stderr == ""


@pytest.mark.smoke
def test_lines_keep_the_streams_order_across_topics_and_keys(sender, path):
    sender.write(sender.message(str(n), topic=f"t{n % 3}", key=str(n % 7)) for n in range(20_000))
    sender.wait_for_delivery()
    assert json_lines(path) == list(range(20_000))


@pytest.mark.smoke
def test_every_body_becomes_one_line_or_is_rejected(sender, path):
    for body in ['{\r\n"a": "\\n"\n}', None, "plain text", b"\x08\nprivate", "5"]:
        sender.send(body)
    sender.wait_for_answers()
    assert path.read_text() == '{  "a": "\\n" }\nnull\nplain text\n5\n'
    assert [(r.number, "private" in r.cause) for r in sender.rejected] == [(4, False)]


def test_nothing_passes_a_held_event(sender, path):
    bodies = ["1", "two\nlines", "3", "4"]
    sender.write(sender.message(body, topic=f"t{n % 2}", hold=True) for n, body in enumerate(bodies))
    sender.wait_for_heartbeats(2)
    assert (json_lines(path), sender.delivered, sender.causes) == ([1], [1], [])
    assert [r.number for r in sender.rejected] == [2]


def test_the_largest_event(sender, path):
    sender.send(b"7" * (65 << 20))
    sender.wait_for_delivery()
    assert path.stat().st_size == (65 << 20) + 1


@pytest.mark.parametrize("before", ["", "1\n", "1"])
def test_a_line_torn_by_a_crash_is_removed(sender, path, before):
    line = b"7" * (32 << 20)

    def crash_while_writing():
        path.write_text(before)
        with Sender("file", {"path": str(path)}) as doomed:
            doomed.send(line)
            deadline = time.monotonic() + 30
            # Without a pause, since the write takes only milliseconds.
            while path.stat().st_size <= len(before) + 1 and time.monotonic() < deadline:
                pass
        return len(before) + 1 < path.stat().st_size < len(line)

    wait_until(crash_while_writing)
    sender.send("2")
    sender.wait_for_delivery()
    assert path.read_text() == ("1\n2\n" if before else "2\n")


@pytest.mark.parametrize("text", ["a note", '{"whole": 1}', '{"unfinished": "'])
def test_a_last_line_of_someone_else_is_kept(sender, path, text):
    for body in "12":
        with path.open("a") as file:
            file.write(text)
        sender.send(body)
        sender.wait_for_delivery()
    assert path.read_text() == f"{text}\n1\n{text}\n2\n"


def test_a_full_disk_is_an_outage_that_tears_no_line(sender, path):
    sender.send("1")
    sender.wait_for_delivery()
    resource.prlimit(sender.process.pid, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    sender.send("2" * 200)
    sender.wait_for_outage("could not write to file")
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        assert (file.read(), sender.delivered) == ("1\n", [1])

    resource.prlimit(sender.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    sender.wait_for_delivery()
    assert json_lines(path) == [1, int("2" * 200)]


@pytest.mark.parametrize("rotate", [lambda path: path.rename(f"{path}.1"), lambda path: os.truncate(path, 0)])
def test_log_rotation(sender, path, rotate):
    sender.send("1")
    sender.wait_for_delivery()
    rotate(path)
    sender.send("2")
    sender.wait_for_delivery()
    assert path.read_text() == "2\n"


def test_streams_share_a_file(sender, path):
    with Sender("file", {"path": str(path)}) as other:
        for n in range(2000):
            sender.send(f'["a", {n}, "{"x" * 3000}"]')
            other.send(f'["b", {n}, "{"y" * 3000}"]')
        sender.wait_for_delivery()
        other.wait_for_delivery()
    for name in "ab":
        assert [line[1] for line in json_lines(path) if line[0] == name] == list(range(2000))


def test_a_foreign_lock_is_an_outage(sender, path):
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        sender.send("1")
        sender.wait_for_outage("locked by another process")
    sender.wait_for_delivery()


def test_a_missing_folder_is_an_outage(tmp_path):
    path = tmp_path / "later" / "events"
    with Sender("file", {"path": str(path)}) as sender:
        sender.send("1")
        cause = sender.wait_for_outage("No such file or directory")
        path.parent.mkdir()
        sender.wait_for_delivery()
        assert (sender.causes, json_lines(path)) == ([cause, ""], [1])


def test_a_fifo_is_refused_without_hanging(sender, path):
    os.mkfifo(path)
    sender.send("1")
    sender.wait_for_outage("is not a regular file")
    assert "is not a regular file" in check("file", {"path": str(path)})["error"]["message"]


@pytest.mark.parametrize("exists", [True, False])
def test_no_link_leads_into_the_data_directory(sender, path, exists):
    target = sender.data_directory / "postgresql.auto.conf"
    if exists:
        target.touch()
    path.symlink_to(target)
    sender.send("1")
    sender.wait_for_outage("is in the data directory" if exists else "could not open file")
    assert json_lines(target) == []


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, 'option "path" is required'),
        ({"path": "events"}, 'option "path" cannot be "events"'),
        ({"path": "/proc/self/cwd/base/../events"}, "is in the data directory"),
        ({"path": "/not/there/"}, "is not a regular file"),
    ],
)
def test_check_refuses(options, problem):
    assert problem in check("file", options)["error"]["message"]
