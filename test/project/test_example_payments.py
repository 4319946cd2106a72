"""examples/payments does what its README says, against a real broker."""

from pathlib import Path

from harness import machine

SETUP = Path(__file__).parents[2] / "examples/payments/setup.sql"
TOPIC = "customer.payments"


def summary(record):
    message = record.json()
    return record.key, message["customer"]["name"], [payment["amount"] for payment in message["payments"]]


def test_payments_arrive_grouped_by_customer_and_window(db, kafka):
    kafka.create_topic(TOPIC, partitions=1)
    machine.run(machine.program("psql"), "-X", "-v", f"brokers={kafka.bootstrap}", "-d", db.dsn, "-f", SETUP)
    db.execute("INSERT INTO payments (customer_id, amount) VALUES (2, 99.00)")
    messages = [summary(record) for record in kafka.consume(TOPIC, 4)]
    assert sorted(messages[:2]) == [(b"1", "Ada", [19.9, 42]), (b"2", "Grace", [5])]
    assert messages[2:] == [(b"1", "Ada", [7.5]), (b"2", "Grace", [99])]
