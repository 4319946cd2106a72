"""The sender as a process: its protocol, its signals and how it ends."""

import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness.machine import free_port, json_lines, run
from harness.sender import Sender, check, frame


@pytest.fixture
def sender(tmp_path):
    """A sender that has delivered something, and so has set up its signals."""
    with Sender("file", {"path": str(tmp_path / "events")}) as running:
        running.send("1")
        running.wait_for_delivery()
        yield running


@pytest.fixture
def stuck():
    """A sender with a message in flight to a broker that never answers."""
    with socket.create_server(("127.0.0.1", free_port())) as silent:
        brokers = f"127.0.0.1:{silent.getsockname()[1]}"
        with Sender("kafka", {"bootstrap.servers": brokers}) as running:
            running.send("1")
            running.wait_for_heartbeats(1)
            yield running


def test_version_and_usage(sender_path):
    assert run(sender_path, "--version").startswith("pg_outbox_sender ")
    by_hand = subprocess.run([sender_path], capture_output=True, text=True, check=False)
    assert by_hand.returncode == 2
    assert "The server starts it" in by_hand.stderr


@pytest.mark.smoke
def test_input_may_end_within_a_frame(sender, tmp_path):
    sender.write([sender.message("2")[:-1]])
    assert (sender.finish(), sender.stderr) == (0, "")
    assert json_lines(tmp_path / "events") == [1]


@pytest.mark.smoke
def test_what_was_written_before_sigterm_is_answered(sender, tmp_path):
    sender.write(sender.message(str(n)) for n in range(2, 50_000))
    sender.process.terminate()
    assert (sender.wait_for_exit(), sender.stderr) == (0, "")
    assert sender.delivered == json_lines(tmp_path / "events")


def test_draining_gives_up_on_a_silent_broker(stuck):
    assert (stuck.finish(), stuck.stderr, stuck.delivered) == (0, "", [])


def test_exits_when_the_relay_is_gone(stuck):
    stuck.socket.shutdown(socket.SHUT_RDWR)
    assert (stuck.wait_for_exit(), stuck.stderr) == (0, "")


def test_signals_meant_for_the_relay_are_ignored(sender):
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGUSR1, signal.SIGUSR2):
        sender.process.send_signal(number)
    sender.send("2")
    sender.wait_for_delivery()


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGABRT", "SIGBUS", "SIGXCPU", "SIGRTMIN", "SIGQUIT"])
def test_fatal_signals_end_with_status_zero(sender, name):
    number = signal.Signals[name]
    sender.process.send_signal(number)
    assert sender.wait_for_exit() == 0
    line = f"pg_outbox_sender: stopped by signal {number.value}\n"
    assert sender.stderr == ("" if name == "SIGQUIT" else line)


def test_library_threads_do_not_block_faults(stuck):
    threads = list(Path(f"/proc/{stuck.process.pid}/task").glob("*/status"))
    assert len(threads) > 2
    for status in threads:
        blocked = int(status.read_text().split("SigBlk:")[1].split()[0], 16)
        assert not blocked & (1 << signal.SIGSEGV - 1)


@pytest.mark.parametrize("garbage", [frame(99, b""), frame(2, b"short"), b"\xff" * 8])
def test_a_bad_frame_ends_with_status_zero(sender, garbage):
    sender.write([garbage])
    assert sender.wait_for_exit() == 0
    assert "frame" in sender.stderr


def test_a_sink_with_nothing_to_say_describes_topics_as_empty(sender):
    sender.describe("orders")
    assert sender.wait(lambda: sender.descriptions) == [("orders", {})]


def test_a_sink_that_cannot_be_built_is_an_outage_reported_once():
    with Sender("file", {"pth": "/nowhere"}) as sender:
        sender.send("1")
        sender.wait_for_heartbeats(1)
        assert sender.causes == ['unknown option "pth". Did you mean "path"?']
        assert (sender.finish(), sender.stderr) == (0, "")


def test_a_relay_of_another_version_is_told_what_to_do():
    with Sender("file", {}, version=0) as sender:
        assert "Restart the server" in sender.wait_for_outage()


@pytest.mark.smoke
def test_check_names_the_nearest_kind():
    error = check("kafak", {})["error"]
    assert (error["sqlstate"], error["message"]) == ("22023", 'unknown sink kind "kafak"')
    assert error["hint"].startswith('Did you mean "kafka"?')


@pytest.mark.smoke
def test_check_masks_secrets_reads_none_and_stays_off_the_network():
    with socket.create_server(("127.0.0.1", free_port())) as broker:
        options = {
            "bootstrap.servers": f"127.0.0.1:{broker.getsockname()[1]}",
            "security.protocol": "sasl_ssl",
            "sasl.mechanism": "PLAIN",
            "sasl.username": {"env": "NOT_SET_YET"},
            "sasl.password": "hunter2",
            "ssl.key.password": {"file": "/not/there/yet"},
            "linger.ms": 2,
        }
        assert check("kafka", options) == {"public_options": options | {"sasl.password": "********"}}
        broker.setblocking(False)
        with pytest.raises(BlockingIOError):
            broker.accept()
