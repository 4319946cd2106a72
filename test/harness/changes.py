"""What a slot of the output plugin gives for a database."""

import json
from typing import Any

from harness.database import Database


class Slot:
    def __init__(self, db: Database) -> None:
        self.db = db
        db.execute("SELECT pg_create_logical_replication_slot(%s, 'pg_outbox')", [db.name])

    def lines(self, **options: str) -> list[str]:
        """Leaves the slot where it is."""
        query = "SELECT data FROM pg_logical_slot_peek_changes(%s, NULL, NULL, VARIADIC %s::text[])"
        return self.db.column(query, [self.db.name, [text for option in options.items() for text in option]])

    def events(self, **options: str) -> list[Any]:
        return [json.loads(line) for line in self.lines(**options)]
