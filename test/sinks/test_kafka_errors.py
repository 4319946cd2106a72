"""Each class of Kafka protocol error, injected by librdkafka's mock cluster."""

import pytest
from confluent_kafka import KafkaError

from harness.mock_kafka import MockKafka
from harness.sender import Sender, check


@pytest.fixture
def mock():
    with MockKafka() as cluster:
        cluster.add_topic("topic")
        yield cluster


@pytest.fixture
def sender(mock):
    # The linger makes one Kafka batch of each request.
    with Sender("kafka", {"bootstrap.servers": mock.bootstrap, "linger.ms": 50}) as running:
        yield running
        assert (running.finish(), running.stderr) == (0, "")


def send_five_despite(mock, sender, *errors, hold=False):
    mock.fail_produce_requests(*(getattr(KafkaError, name) for name in errors))
    sender.write(sender.message(str(n), key="key", hold=hold) for n in range(1, 6))


def stored(mock):
    return [record.json() for record in mock.read_all("topic")]


@pytest.mark.parametrize(
    "error",
    [
        "_TRANSPORT",
        "NOT_LEADER_FOR_PARTITION",
        "REQUEST_TIMED_OUT",
        "NOT_ENOUGH_REPLICAS",
        "NOT_ENOUGH_REPLICAS_AFTER_APPEND",
        "KAFKA_STORAGE_ERROR",
        "UNKNOWN_TOPIC_OR_PART",
    ],
)
def test_passing_errors_are_waited_out(mock, sender, error):
    send_five_despite(mock, sender, error, error)
    sender.wait_for_delivery()
    assert (stored(mock), sender.rejected) == ([1, 2, 3, 4, 5], [])


@pytest.mark.smoke
def test_only_the_event_that_also_fails_alone_is_rejected(mock, sender):
    error = "INVALID_RECORD"
    send_five_despite(mock, sender, error, "NO_ERROR", error)
    sender.wait_for_answers()
    assert stored(mock) == [1, 3, 4, 5]
    assert [(r.number, error in r.cause) for r in sender.rejected] == [(2, True)]


@pytest.mark.smoke
@pytest.mark.parametrize("error", ["MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE"])
def test_a_batch_that_is_too_large_is_halved_before_an_event_is_blamed(mock, sender, error):
    # Five, two, the first, the second, and the second again as a suspect.
    send_five_despite(mock, sender, error, error, "NO_ERROR", error, error)
    sender.wait_for_answers()
    assert stored(mock) == [1, 3, 4, 5]
    assert [(r.number, error in r.cause) for r in sender.rejected] == [(2, True)]


def test_a_held_event_is_reported_once_and_keeps_its_place(mock, sender):
    send_five_despite(mock, sender, "INVALID_RECORD", "NO_ERROR", *["INVALID_RECORD"] * 2, hold=True)
    sender.wait_for_delivery()
    assert (stored(mock), [r.number for r in sender.rejected]) == ([1, 2, 3, 4, 5], [2])


@pytest.mark.parametrize(
    "error",
    [
        "TOPIC_AUTHORIZATION_FAILED",
        "CLUSTER_AUTHORIZATION_FAILED",
        "OUT_OF_ORDER_SEQUENCE_NUMBER",
        "INVALID_TIMESTAMP",
        "UNKNOWN",
    ],
)
def test_configuration_and_fatal_errors_are_outages_replayed_in_order(mock, sender, error):
    send_five_despite(mock, sender, error, error)
    sender.wait_for_outage(error)
    sender.wait_for_delivery()
    assert (stored(mock), sender.rejected) == ([1, 2, 3, 4, 5], [])


def test_oauthbearer_without_a_source_of_tokens_is_refused():
    sasl = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "OAUTHBEARER"}
    error = check("kafka", {"bootstrap.servers": "127.0.0.1:1"} | sasl)["error"]
    assert error["sqlstate"] == "22023" and "a token" in error["message"]
