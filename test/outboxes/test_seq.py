"""The `seq` of generated outboxes, which emit() and captures take without nextval()."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.waiting import wait_until

EMIT = "SELECT outbox.emit('e', '{}') FROM generate_series(1, %s)"
INSERT = "INSERT INTO e_outbox (payload) SELECT '{}' FROM generate_series(1, %s)"


@pytest.mark.parametrize("kind", ["capture", "capture_aggregate"])
def test_lastval_stays_the_applications(db, kind):
    db.execute(f"""
        CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY (START 500) PRIMARY KEY);
        SELECT outbox.{kind}('orders', 'order'), outbox.create_event_type('e')
    """)
    db.execute("INSERT INTO orders DEFAULT VALUES")
    db.execute(EMIT, [1])
    assert db.value("SELECT lastval()") == 500
    assert db.column("SELECT seq FROM orders_order_outbox UNION ALL SELECT seq FROM e_outbox") == [1, 2]


@pytest.mark.smoke
def test_emit_and_plain_inserts_share_the_sequence(db):
    db.execute("SELECT outbox.create_event_type('e')")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda statement: db.connect().execute(statement, [5000]), [EMIT, INSERT] * 2))
    assert db.rows("SELECT min(seq), max(seq), count(*) FROM e_outbox") == [(1, 20_000, 20_000)]


@pytest.mark.smoke
def test_no_number_is_repeated_after_a_crash_or_a_promotion(make_cluster):
    cluster = make_cluster()
    db = cluster.create_database()
    db.execute("SELECT outbox.create_event_type('e')")
    highest = "SELECT max(seq) FROM e_outbox"

    def assert_goes_on(db):
        before = db.value(highest)
        db.execute(EMIT, [1])
        assert before < db.value(highest) <= before + 34

    for steps in [
        [(EMIT, [1])],
        [(EMIT, [40]), (INSERT, [3])],
        [(INSERT, [40]), ("CHECKPOINT",), (EMIT, [3])],
    ]:
        for step in steps:
            db.execute(*step)
        db.close()
        cluster.restart("immediate")
        assert_goes_on(db)

    standby = cluster.standby()
    with standby.database(db.name) as copy:
        db.execute(EMIT, [100])
        wait_until(lambda: copy.value(highest) == db.value(highest))
        standby.promote()
        assert_goes_on(copy)
