"""The sender converts a huge payload to a user's message in a small multiple of its size."""

import json
from pathlib import Path

import pytest
from google.protobuf import json_format
from test_protobuf import Schema

from harness.sender import Sender

PROTO = """
syntax = "proto3";
import "google/protobuf/any.proto";
message M {
  repeated int32 numbers = 1;
  repeated google.protobuf.Any in_list = 2;
  map<string, google.protobuf.Any> in_map = 3;
  M inner = 4;
}
"""
NUMBERS = [1] * 1_500_000


def packed(members, type_name="M"):
    return members | {"@type": f"type.googleapis.com/{type_name}"}


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    source = tmp_path_factory.mktemp("huge") / "m.proto"
    source.write_text(PROTO)
    return Schema(source, source.parent)


def convert(receiver, schema, payload):
    with Sender("http", {"url": receiver.url}, body_options=schema.options("M")) as sender:
        sender.send(json.dumps(payload))
        sender.wait_for_answers()
        status = Path(f"/proc/{sender.process.pid}/status").read_text()
        assert int(status.split("VmHWM:")[1].split()[0]) < 100_000
        return sender.rejected


def test_an_any_whose_type_comes_last_is_converted(receiver, schema):
    deepest = packed({"value": packed({"numbers": NUMBERS}) | {"inner": {}}}, "google.protobuf.Any")
    payload = {"inner": {"in_map": {"a,": packed({"numbers": [2], "inList": [packed({}), deepest]})}}}
    assert convert(receiver, schema, payload) == []

    message = schema["M"].FromString(receiver.accepted[0].body)
    found = json_format.MessageToDict(message, descriptor_pool=schema.pool)["inner"]["inMap"]["a,"]
    assert found == payload["inner"]["in_map"]["a,"]


def test_an_any_without_a_type_is_rejected(receiver, schema):
    (rejection,) = convert(receiver, schema, {"inList": [{"numbers": NUMBERS}]})
    assert "does not fit" in rejection.cause
