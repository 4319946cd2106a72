"""A strict stand-in for Nakadi's publishing API, with an OAuth2 token endpoint at /oauth2/token.

It follows the rules of Nakadi's published source, and what its last commit answered on a real Kafka.
`script` and `rule` replace the reply to a batch with any other.
"""

import base64
import json
import math
import random
import re
import ssl
import threading
import uuid
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

from jsonschema import Draft4Validator  # type: ignore[import-untyped]

from harness.web import Receiver, Reply, Request

Event = dict[str, Any]

EVENT_BYTES = 999_000
STEPS = ("none", "validating", "partitioning", "enriching")

_PATH = re.compile(r"/event-types/([a-zA-Z][-\w]*(?:\.[0-9a-zA-Z][-\w]*)*)(/events|/partitions|)", re.ASCII)
_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d)T([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)",
    re.ASCII | re.IGNORECASE,
)
_STRING = {"type": "string"}
_UUID = {"type": "string", "pattern": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\Z"}
_METADATA = {
    "eid": _UUID,
    "occurred_at": _STRING,
    "partition": _STRING,
    "flow_id": _STRING,
    "parent_eids": {"type": "array", "items": _UUID},
    "span_ctx": {"type": "object", "additionalProperties": _STRING},
}


class _Failure(Exception):
    """One event fails one step."""


@dataclass
class EventType:
    name: str
    category: str = "data"
    schema: dict[str, Any] = field(default_factory=dict)
    cleanup_policy: str = "delete"
    partition_strategy: str = "random"
    partition_key_fields: Sequence[str] = ()
    partitions: int = 1
    compatibility_mode: str = "forward"
    events: list[Event] = field(default_factory=list)  # as a consumer reads them

    def __post_init__(self) -> None:
        needs_metadata = self.partition_strategy == "user_defined" or self.cleanup_policy != "delete"
        if self.category == "undefined" and needs_metadata:
            raise ValueError("a type of category undefined can be neither user_defined nor compacted")

    def description(self) -> dict[str, Any]:
        hidden = ("events", "partitions")
        shown = {name: value for name, value in vars(self).items() if name not in hidden}
        return shown | {
            "schema": {"type": "json_schema", "schema": json.dumps(self.schema), "version": "1.0.0"}
        }

    def validator(self) -> Any:
        own = dict(self.schema)
        if self.compatibility_mode == "compatible":
            own["additionalProperties"] = False
        compaction = {"partition_compaction_key": _STRING | {"minLength": 1}}
        if self.cleanup_policy == "delete":
            compaction = {}
        metadata = _exactly(
            _METADATA | compaction | {"event_type": {"enum": [self.name]}},
            ["eid", "occurred_at", *compaction],
        )
        if self.category == "data":
            op = {"enum": ["C", "U", "D", "S"]}
            members = {
                "metadata": metadata,
                "data": own | {"type": "object"},
                "data_type": _STRING,
                "data_op": op,
            }
            return Draft4Validator(_exactly(members, list(members)))
        if self.category == "business":
            properties = own.get("properties", {}) | {"metadata": metadata}
            own |= {"properties": properties, "required": [*own.get("required", []), "metadata"]}
        return Draft4Validator(own)

    def partition_of(self, event: Event) -> str:
        if self.partition_strategy == "user_defined":
            chosen = event["metadata"].get("partition")
            if chosen not in map(str, range(self.partitions)):
                raise _Failure(f"partition {chosen!r} does not exist")
            return str(chosen)
        if self.partition_strategy == "hash":
            root = event["data"] if self.category == "data" else event
            values = [_follow(root, path) for path in self.partition_key_fields]
            return str(zlib.crc32(repr(values).encode()) % self.partitions)
        return str(random.randrange(self.partitions))


class Nakadi(Receiver):
    """Use as `with Nakadi() as nakadi`. It asks for a token once `tokens` or `clients` holds any."""

    def __init__(self, tls: ssl.SSLContext | None = None, port: int = 0) -> None:
        super().__init__(tls, port)
        self.event_types: dict[str, EventType] = {}
        self.tokens: set[str] = set()
        self.clients: dict[str, str] = {}  # OAuth2 client id -> secret
        self.token_lifetime = 3600
        self.token_url = f"{self.url}/oauth2/token"
        self.grants: list[dict[str, str]] = []
        # Whether the storage behind takes a valid event. If not, the batch gets a 207.
        self.stores: Callable[[Event], bool] = lambda _: True
        # Seconds until that 207. The real server waits 30 for its Kafka.
        self.storage_timeout = 0.0
        self._lock = threading.Lock()

    def create_event_type(self, name: str, category: str = "data", **settings: Any) -> EventType:
        self.event_types[name] = EventType(name, category, **settings)
        return self.event_types[name]

    def events(self, name: str) -> list[Event]:
        return list(self.event_types[name].events)

    def batches(self) -> list[Request]:
        return [request for request in self.requests if request.path.endswith("/events")]

    def answer(self, request: Request) -> Reply:
        if (request.method, request.path) == ("POST", "/oauth2/token"):
            return self._grant(request)
        allowed = [f"Bearer {token}" for token in self.tokens.copy()]
        if (self.tokens or self.clients) and request.headers.get("Authorization") not in allowed:
            return problem(401, "Full authentication is required to access this resource")
        if (request.method, request.path) == ("GET", "/event-types"):
            return Reply(200, [each.description() for each in self.event_types.values()])
        match = _PATH.fullmatch(request.path)
        event_type = self.event_types.get(match[1]) if match else None
        if not match or not event_type:
            return problem(404, "EventType does not exist")
        if (request.method, match[2]) == ("POST", "/events"):
            return self.scripted(request) or self.publish(event_type, request)
        if request.method != "GET" or match[2] == "/events":
            return problem(405, "Method not allowed")
        if "Content-Encoding" in request.headers:
            return problem(406, "GET method doesn't support gzip content encoding")
        if match[2]:
            offsets = {"oldest_available_offset": "001-0001-" + "0" * 18, "newest_available_offset": "BEGIN"}
            unsorted = random.sample(range(event_type.partitions), event_type.partitions)
            return Reply(200, [offsets | {"partition": str(number)} for number in unsorted])
        return Reply(200, event_type.description())

    def publish(self, event_type: EventType, request: Request) -> Reply:
        if request.headers.get_content_type() not in ("application/json", "text/plain"):
            return problem(415, "Content type not supported")
        try:
            events, sizes = _parse_batch(request.body.decode())
        except ValueError as error:
            return problem(400, f"Error occurred when parsing event(s). {error}")
        if refusal := _check_batch(event_type, events, sizes):
            return refusal

        flow_id = request.headers.get("X-Flow-Id") or uuid.uuid4().hex
        with self._lock:
            stored = [self.stores(event) for event in events]
            kept = [event for event, taken in zip(events, stored, strict=True) if taken]
            event_type.events += [_enriched(event_type, event, flow_id) for event in kept]
        if all(stored):
            return Reply(200, headers={"X-Flow-Id": flow_id})
        self.closing.wait(self.storage_timeout)
        items = [
            item(event, "submitted" if taken else "failed", "publishing", "" if taken else "internal error")
            | {"partition": event_type.partition_of(event)}
            for event, taken in zip(events, stored, strict=True)
        ]
        return Reply(207, items)

    def _grant(self, request: Request) -> Reply:
        form = dict(parse_qsl(request.body.decode()))
        client, secret = form.get("client_id", ""), form.get("client_secret", "")
        if basic := request.headers.get("Authorization", "").removeprefix("Basic "):
            client, secret = map(unquote_plus, base64.b64decode(basic).decode().split(":"))
        if form.get("grant_type") != "client_credentials":
            return Reply(400, {"error": "unsupported_grant_type"})
        if self.clients.get(client) != secret:
            return Reply(401, {"error": "invalid_client", "error_description": f"{secret} is wrong"})
        token = uuid.uuid4().hex
        self.tokens.add(token)
        self.grants.append(form)
        return Reply(200, {"access_token": token, "token_type": "Bearer", "expires_in": self.token_lifetime})


def problem(status: int, detail: str, **headers: str) -> Reply:
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return Reply(status, body, {"Content-Type": "application/problem+json", **headers})


def item(event: Event, status: str, step: str, detail: str = "") -> dict[str, str | None]:
    eid = _eid(event) or ""
    return {"eid": eid, "publishing_status": status, "step": step, "detail": detail, "partition": None}


def _eid(event: Event) -> str | None:
    metadata = event.get("metadata")
    eid = metadata.get("eid") if isinstance(metadata, dict) else None
    return eid if isinstance(eid, str) else None


def _exactly(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _follow(value: Any, path: str) -> Any:
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise _Failure(f"field {path} is missing")
        value = value[name]
    return value


def _unique(members: list[tuple[str, Any]]) -> Event:
    if len(unique := dict(members)) < len(members):
        raise ValueError("Duplicate key")
    return unique


def _int64(text: str) -> int:
    if not -(2**63) <= (number := int(text)) < 2**63:
        raise ValueError(f"Can not parse long value: {text}")
    return number


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"Value {text} can not be used")
    return number


def _parse_batch(text: str) -> tuple[list[Event], list[int]]:
    """The events, and their sizes as sent."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_unique, parse_int=_int64, parse_float=_finite, parse_constant=_finite
    )
    events = decoder.decode(text)
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise ValueError("Expected an array of objects")
    sizes, end = [], 0
    for _ in events:
        start = text.index("{", end)
        end = decoder.raw_decode(text, start)[1]
        sizes.append(len(text[start:end].encode()))
    return events, sizes


def _check_batch(event_type: EventType, events: list[Event], sizes: list[int]) -> Reply | None:
    """Each step covers the whole batch, and stops at its first failure."""
    validator = event_type.validator()
    enriched = event_type.category != "undefined"
    for step in ("validating", "partitioning"):
        for position, event in enumerate(events):
            try:
                if step == "validating":
                    _validate(validator, event, sizes[position], enriched)
                else:
                    event_type.partition_of(event)
            except _Failure as failure:
                if enriched and _eid(event) is None:
                    return problem(400, 'JSONObject["eid"] not found')
                partitions = [event_type.partition_of(e) for e in events[:position] if step == "partitioning"]
                return aborted_batch(events, position, step, str(failure), partitions)
    return None


def aborted_batch(
    events: list[Event], position: int, step: str, detail: str, partitions: Sequence[str] = ()
) -> Reply:
    """The 422 for a batch in which one event fails one step. The first events may have `partitions`."""
    previous = STEPS[STEPS.index(step) - 1]
    items = [item(event, "aborted", step if at < position else previous) for at, event in enumerate(events)]
    items[position] = item(events[position], "failed", step, detail)
    for each, partition in zip(items, partitions, strict=False):
        each["partition"] = partition
    return Reply(422, items)


def _validate(validator: Any, event: Event, size: int, has_metadata: bool) -> None:
    for error in validator.iter_errors(event):
        raise _Failure(f"#/{'/'.join(map(str, error.path))}: {error.message}")
    if has_metadata and not _is_time(event["metadata"]["occurred_at"]):
        raise _Failure("#/metadata/occurred_at: not a valid date-time")
    if size > EVENT_BYTES:
        raise _Failure(f"Event too large: {size} bytes, max size is {EVENT_BYTES} bytes")


def _is_time(text: str) -> bool:
    try:
        return bool((match := _TIME.fullmatch(text)) and date.fromisoformat(match[1]))
    except ValueError:
        return False


def _enriched(event_type: EventType, event: Event, flow_id: str) -> Event:
    if event_type.category == "undefined":
        return event
    added = {"event_type": event_type.name, "partition": event_type.partition_of(event), "version": "1.0.0"}
    return event | {"metadata": {"flow_id": flow_id} | event["metadata"] | added}
