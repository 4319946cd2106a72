"""examples/orders does what its README says, against a real broker."""

from pathlib import Path

from harness import machine

EXAMPLE = Path(__file__).parents[2] / "examples/orders"
TOPIC = "shop.order"


def summary(record):
    order = record.json()
    lines = {line["sku"]: line["quantity"] for line in order["order_lines"]}
    return record.key, record.headers["op"], order["is_active"], lines


def test_the_order_story_is_three_messages_in_order(db, kafka):
    kafka.create_topic(TOPIC, partitions=3)
    scripts = ["-f", EXAMPLE / "setup.sql", "-f", EXAMPLE / "story.sql"]
    machine.run(machine.program("psql"), "-X", "-v", f"brokers={kafka.bootstrap}", "-d", db.dsn, *scripts)
    db.wait_for_delivery("orders")
    records = kafka.read_all(TOPIC)
    assert [summary(record) for record in records] == [
        (b"7", b"create", True, {"ink": 1, "pen": 2}),
        (b"7", b"update", True, {"pen": 5}),
        (b"7", b"delete", False, {"pen": 5}),
    ]
    assert records[1].value.decode() in (EXAMPLE / "README.md").read_text()
