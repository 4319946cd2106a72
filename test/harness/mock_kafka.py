"""librdkafka's mock cluster, only for the protocol errors that a real broker cannot be made to give."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_int16, c_size_t, c_void_p

from harness.kafka import Kafka

_PRODUCE = 0
_library = ctypes.CDLL("librdkafka.so.1")
for _name in ("conf_new", "new", "mock_cluster_new"):
    getattr(_library, f"rd_kafka_{_name}").restype = c_void_p
_library.rd_kafka_mock_cluster_bootstraps.restype = c_char_p


class MockKafka(Kafka):
    """A cluster which can be read like a real one."""

    def __init__(self, brokers: int = 1) -> None:
        conf = c_void_p(_library.rd_kafka_conf_new())
        _library.rd_kafka_conf_set_log_cb(conf, None)
        self._client = c_void_p(_library.rd_kafka_new(0, conf, None, c_size_t(0)))
        self._cluster = c_void_p(_library.rd_kafka_mock_cluster_new(self._client, brokers))

    def __enter__(self) -> MockKafka:
        return self

    def destroy(self) -> None:
        _library.rd_kafka_mock_cluster_destroy(self._cluster)
        _library.rd_kafka_destroy(self._client)

    def address(self, listener: str) -> str:
        return str(_library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode())

    def add_topic(self, name: str, partitions: int = 1) -> None:
        _library.rd_kafka_mock_topic_create(self._cluster, name.encode(), partitions, 1)

    def fail_topic(self, name: str, error: int) -> None:
        """Metadata gives this error code for the topic."""
        _library.rd_kafka_mock_topic_set_error(self._cluster, name.encode(), error)

    def delay_answers(self, seconds: float) -> None:
        _library.rd_kafka_mock_broker_set_rtt(self._cluster, 1, int(1000 * seconds))

    def set_leader(self, topic: str, partition: int, broker: int) -> None:
        """Brokers count from 1, and -1 is none."""
        _library.rd_kafka_mock_partition_set_leader(self._cluster, topic.encode(), partition, broker)

    def fail_produce_requests(self, *errors: int) -> None:
        """The next requests get these error codes, one each."""
        codes = (c_int * len(errors))(*errors)
        _library.rd_kafka_mock_push_request_errors_array(
            self._cluster, c_int16(_PRODUCE), c_size_t(len(errors)), codes
        )
