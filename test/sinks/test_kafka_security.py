"""TLS and SASL against a real broker."""

import ctypes
import shutil
from pathlib import Path

import confluent_kafka
import pytest

from harness.certificates import Authority
from harness.kafka import Kafka
from harness.sender import Sender

PASSWORD = "correct-horse"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def broker(kafka_available, authority):
    """Its certificate names 127.0.0.1 only, and its SSL listener demands the client's."""
    sasl = "listener.name.sasl_ssl"
    modules = "org.apache.kafka.common.security"
    plain = f'{modules}.plain.PlainLoginModule required user_alice="{PASSWORD}";'
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": authority.issue("127.0.0.1").bundle,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.certificate,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        f"{sasl}.plain.sasl.jaas.config": plain,
        f"{sasl}.scram-sha-256.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        f"{sasl}.scram-sha-512.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
    }
    scram = [f"SCRAM-SHA-{bits}=[name=alice,password={PASSWORD}]" for bits in (256, 512)]
    with Kafka(listeners=["SSL", "SASL_SSL"], properties=properties, scram=scram) as running:
        yield running


@pytest.fixture
def topic(broker):
    return broker.create_topic()


@pytest.fixture
def options(broker, authority):
    def make(listener, further):
        return {
            "bootstrap.servers": broker.address(listener),
            "security.protocol": listener.lower(),
            "ssl.ca.location": str(authority.certificate),
        } | further

    return make


@pytest.fixture
def recent_library(tmp_path):
    """An environment in which the sender loads the Python client's librdkafka, as Kafka 4's SCRAM needs."""
    bundled = Path(confluent_kafka.__file__).parents[1] / "confluent_kafka.libs"
    (tmp_path / "librdkafka.so.1").symlink_to(next(bundled.glob("librdkafka*")))
    return {"LD_LIBRARY_PATH": f"{tmp_path}:{bundled}"}


def sasl(mechanism, password):
    return {"sasl.mechanism": mechanism, "sasl.username": "alice", "sasl.password": password}


def client(identity):
    return {"ssl.certificate.location": str(identity.certificate), "ssl.key.location": str(identity.key)}


def values(broker, topic):
    return [record.json() for record in broker.read_all(topic)]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_sasl(broker, topic, options, recent_library, mechanism):
    given = options("SASL_SSL", sasl(mechanism, {"env": "KAFKA_PASSWORD"}))
    library = {} if mechanism == "PLAIN" else recent_library
    with Sender("kafka", given, env={"KAFKA_PASSWORD": PASSWORD} | library) as sender:
        sender.send("1", topic=topic)
        sender.wait_for_delivery()
    assert values(broker, topic) == [1]


def test_a_library_too_old_for_scram_is_named(broker, topic, options):
    with Sender("kafka", options("SASL_SSL", sasl("SCRAM-SHA-256", PASSWORD))) as sender:
        sender.send("1", topic=topic)
        if ctypes.CDLL("librdkafka.so.1").rd_kafka_version() < 0x02060100:
            sender.wait_for_outage("SCRAM needs librdkafka 2.6.1")
        else:
            sender.wait_for_delivery()


def test_a_password_that_is_missing_then_wrong_then_right(broker, topic, options, tmp_path):
    file = tmp_path / "password"
    with Sender("kafka", options("SASL_SSL", sasl("PLAIN", {"file": str(file)}))) as sender:
        sender.write(sender.message(str(n), topic=topic, key="key") for n in range(5))
        sender.wait_for_outage("No such file or directory")
        file.write_text("stale-horse\n")
        sender.wait_for_outage("SASL authentication error")
        file.write_text(PASSWORD + "\r\n")
        sender.wait_for_delivery()
        assert "horse" not in str(sender.causes)
        assert (sender.stderr, sender.rejected) == ("", [])
    assert values(broker, topic) == list(range(5))


def test_a_client_certificate_with_an_encrypted_key(broker, topic, options, authority):
    further = client(authority.issue("sender", password=PASSWORD)) | {"ssl.key.password": PASSWORD}
    with Sender("kafka", options("SSL", further)) as sender:
        sender.send("1", topic=topic)
        sender.wait_for_delivery()
    assert values(broker, topic) == [1]


def test_a_refused_client_certificate_is_replaced_without_a_restart(
    broker, topic, options, authority, tmp_path
):
    foreign, trusted = Authority(tmp_path).issue("sender"), authority.issue("sender")
    with Sender("kafka", options("SSL", client(foreign))) as sender:
        sender.send("1", topic=topic)
        sender.wait_for_outage("Kafka: ssl://")
        shutil.copy(trusted.certificate, foreign.certificate)
        shutil.copy(trusted.key, foreign.key)
        sender.wait_for_delivery()
    assert values(broker, topic) == [1]


@pytest.mark.parametrize("flaw", ["authority", "name"])
def test_the_broker_is_verified(broker, topic, options, tmp_path, flaw):
    flaws = {
        "authority": {"ssl.ca.location": str(Authority(tmp_path).certificate)},
        "name": {
            "bootstrap.servers": broker.address("SASL_SSL").replace("127.0.0.1", "localhost"),
            "broker.address.family": "v4",
        },
    }
    with Sender("kafka", options("SASL_SSL", sasl("PLAIN", PASSWORD) | flaws[flaw])) as sender:
        sender.send("1", topic=topic)
        sender.wait_for_outage("certificate verify failed")
    assert values(broker, topic) == []
