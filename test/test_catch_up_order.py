"""A catch-up keeps the order of a key across the outboxes that it merges."""

import pytest

from harness.machine import give_to_server
from harness.streams import FileStream, call, emit_numbers
from harness.waiting import wait_until


@pytest.mark.parametrize(
    "command",
    [
        "VACUUM FULL f_outbox",
        "ALTER TABLE f_outbox ADD x float DEFAULT random()",
        "VACUUM FREEZE f_outbox",
        "SELECT",
    ],
)
def test_maintenance_during_a_catch_up_lets_no_row_overtake(db, folder, command):
    call(db, "create_event_type", "e")
    call(db, "create_event_type", "f")
    emit_numbers(db, "e", 1, 1)
    stream = FileStream(db, folder / "missing")
    wait_until(lambda: db.value("SELECT slot_is_ready FROM outbox._stream_states"))
    db.wait_for_state("s", "retrying")
    stream.pause()
    emit_numbers(db, "e", 2, 2)
    emit_numbers(db, "f", 3, 3)
    db.execute(command)
    (folder / "missing").mkdir()
    give_to_server(folder / "missing")
    stream.resume()
    assert list(dict.fromkeys(stream.numbers())) == [1, 2, 3]
