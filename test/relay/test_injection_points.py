"""What the race tests rely on."""

from harness.races import frozen, held_at, worker_pid
from harness.streams import FileStream, call, emit_numbers


def test_a_held_relay_can_be_stopped(db, folder):
    call(db, "create_event_type", "e")
    emit_numbers(db, "e", 1, 2)
    with held_at(db, "scan-chosen") as point:
        stream = FileStream(db, folder)
        assert point.wait() == worker_pid(db, "relay")
        stream.pause()
        assert stream.written() == []
    stream.resume()
    assert stream.numbers() == [1, 2]


def test_a_point_holds_only_its_own_databases_workers(db, admin, folder):
    call(db, "create_event_type", "e")
    emit_numbers(db, "e", 1, 2)
    with held_at(admin, "scan-chosen"):
        assert FileStream(db, folder).numbers() == [1, 2]


def test_a_busy_relay_is_frozen_where_it_holds_nobody_up(db, folder):
    call(db, "create_event_type", "e")
    stream = FileStream(db, folder).start()
    for turn in range(10):
        emit_numbers(db, "e", 500 * turn + 1, 500 * (turn + 1))
        with frozen(db, "relay") as relay:
            assert stream.status()["relay_pid"] == relay
    assert stream.numbers() == list(range(1, 5001))
