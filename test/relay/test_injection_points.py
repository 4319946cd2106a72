"""What the race tests rely on."""

from harness.races import held_at, worker_pid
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
