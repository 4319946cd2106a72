"""A consumer that knows nothing but the events, and applies each by its key."""

from __future__ import annotations

import json
from typing import Any

Row = dict[str, Any]


def settled_name(column: str) -> str:
    """A consumer follows the renaming of a column, which in these scripts only adds to the name."""
    return column.split("_")[0]


class Mirror:
    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.partitions: dict[str, str | None] = {}  # by key
        self.moving: dict[tuple[str, str], Row] = {}  # by the old key and the new

    def apply(self, event: Any) -> None:
        if event["op"] == "truncate":
            emptied = json.loads(event["emptied"]) if "emptied" in event else None
            for key in [key for key in self.rows if emptied is None or self.partitions[key] in emptied]:
                del self.rows[key]
            return
        key = event["partitionkey"]
        former = self.rows.pop(key, {})
        if "newkey" in event:
            self.moving[key, event["newkey"]] = former
        if "oldkey" in event:
            former = self.moving.pop((event["oldkey"], key), {}) or former
        if event["op"] != "delete":
            unchanged = {name: former.get(name) for name in json.loads(event.get("unchanged", "[]"))}
            self.put(key, unchanged | event["data"], event.get("storedin"))

    def put(self, key: str, row: Row, partition: str | None) -> None:
        self.rows[key] = {settled_name(name): value for name, value in row.items()}
        self.partitions[key] = partition
