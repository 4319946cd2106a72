"""A DEFAULT on a generated outbox fills in what an event leaves open."""

from harness.streams import call, refusal
from harness.waiting import wait_until

ID = "00000000-0000-0000-0000-000000000001"


def test_defaults_fill_what_an_event_lacks(db):
    db.execute(f"""
        CREATE TABLE orders (n int PRIMARY KEY);
        SELECT outbox.capture('orders', 'order'), outbox.emit('order', '0');
        ALTER TABLE orders_order_outbox
            ALTER headers SET DEFAULT jsonb_build_object('actor', current_setting('app.actor')),
            ALTER key SET DEFAULT 'none', ALTER occurred_at SET DEFAULT '2020-01-01Z',
            ALTER id SET DEFAULT '{ID}';
        SET app.actor = 'ada'; INSERT INTO orders VALUES (1)""")
    assert str(call(db, "emit", "order", "2")) == ID
    other = str(call(db, "emit", "order", "3", key="k", headers={"own": 1}, id=ID.replace("1", "2")))
    assert db.rows("""SELECT id::text, key, headers, occurred_at = '2020-01-01Z'
                      FROM orders_order_outbox ORDER BY seq OFFSET 1""") == [
        (ID, "1", {"actor": "ada"}, True),
        (ID, "none", {"actor": "ada"}, True),
        (other, "k", {"own": 1}, True),
    ]


def test_a_default_runs_as_the_outboxs_owner(db):
    db.execute("""
        CREATE ROLE shop; CREATE TABLE orders (n int PRIMARY KEY); ALTER TABLE orders OWNER TO shop;
        GRANT CREATE ON SCHEMA public TO shop; SELECT outbox.capture_aggregate('orders', 'order');
        ALTER TABLE orders_order_outbox ALTER headers SET DEFAULT jsonb_build_object('by', current_user);
        INSERT INTO orders VALUES (1)""")
    assert db.column("SELECT headers FROM orders_order_outbox") == [{"by": "shop"}]

    query = "SELECT 'k' AS key, '1' AS payload"
    call(db, "create_publisher", "p", "order", query, "2020-01-01Z", "1 day", end_at="2020-01-02Z")
    wait_until(lambda: db.column("SELECT headers FROM orders_order_outbox") == [{"by": "shop"}] * 2)


def test_the_default_of_seq_is_kept(db):
    call(db, "create_event_type", "e")
    assert "must keep its default" in refusal(db, "ALTER TABLE e_outbox ALTER seq SET DEFAULT 1")
    db.execute("SET quote_all_identifiers = on; ALTER TABLE e_outbox ADD note text")
