"""The commands of an administrator that put undelivered events at risk."""

import random
from contextlib import suppress

from psycopg import errors

from chaos.schedule import CDC, OUTBOX_STREAMS, Fault, Kind
from chaos.watch import Watch
from harness.database import Database
from harness.streams import call
from harness.tools.repack import repack

ALL_YEAR = ["emitted", "account.changed", "slice.*", "journal", "note.plain", "transient", "order.changed"]
EVENT_TYPES = {CDC: ["product.changed", "signal"]} | dict.fromkeys(OUTBOX_STREAMS, [*ALL_YEAR, "seasonal.*"])

# No key of these has events in another outbox, so one can leave a stream and come back without disorder.
_SEPARATE = ["journal", "notes", "transients", "seasonal_event_outbox", "orders_order_changed_outbox"]
_OUTBOXES = [*_SEPARATE, "emitted_outbox", "accounts_account_changed_outbox"]

# A stream cannot gain an outbox that it may not read, so retention would keep nothing for it.
_GRANT_SEASONAL = "LOCK ONLY seasonal_event_outbox IN ACCESS SHARE MODE; " + "; ".join(
    f"GRANT SELECT ON seasonal_event_outbox TO {stream}_reader" for stream in OUTBOX_STREAMS
)


class Administrator:
    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    def command(self, db: Database, fault: Fault) -> bool:
        """Whether it was accepted. The only refusal that it takes is SQLSTATE 55006."""
        try:
            self._command(db, fault, random.Random(fault.seed))
        except errors.ObjectInUse:
            return False
        return True

    def _command(self, db: Database, fault: Fault, dice: random.Random) -> None:
        stream = fault.stream
        parts = db.column("SELECT part FROM parts WHERE NOT is_gone ORDER BY 1")
        part = dice.choice([parts[0], parts[-1]])  # writers have long left the one, and fill the other
        match fault.kind:
            case Kind.PAUSE:
                self.watch.pause(db, stream)
                call(db, "resume_stream", stream)
            case Kind.REVOKE:
                table = dice.choice(_SEPARATE)
                # Neither takes a lock, so DDL beside them would fail with "tuple concurrently updated".
                lock = f"LOCK ONLY {table} IN ACCESS SHARE MODE"
                self._run(db, f"{lock}; REVOKE SELECT ON {table} FROM {stream}_reader")
                self._undo_later(fault, f"{lock}; GRANT SELECT ON {table} TO {stream}_reader")
            case Kind.CHANGE_OWNER:
                table = dice.choice([*_OUTBOXES, f"journal_{part}", "accounts", "products"])
                self._run(db, f"ALTER TABLE {table} OWNER TO keeper_{dice.randint(1, 2)}")
                self._run(
                    db, f"SELECT outbox.alter_stream('{stream}', owner => '{stream}_{dice.randint(1, 2)}')"
                )
            case Kind.CHANGE_EVENT_TYPES:
                # On all streams at once, for retention keeps only the rows that none of them covers.
                self._run(db, _set_event_types(ALL_YEAR))
                self._undo_later(fault, f"{_GRANT_SEASONAL}; {_set_event_types(EVENT_TYPES[stream])}")
            case Kind.ATTACH_PARTITION:
                self._run(db, f"CALL attach_part({dice.randint(1, 60)})")
            case Kind.DETACH_PARTITION | Kind.DROP_PARTITION:
                self._run(db, f"CALL remove_part({part}, {fault.kind == Kind.DETACH_PARTITION})")
            case Kind.TRUNCATE:
                self._run(db, f"TRUNCATE {dice.choice([dice.choice(_carried(db)), f'journal_{part}'])}")
            case Kind.DELETE:
                self._run(db, f"DELETE FROM {dice.choice(_carried(db))}")
            case Kind.REPACK:
                tables = ["emitted_outbox", f"journal_{parts[-1]}", "notes", "products", "outbox._progress"]
                repack(db, dice.choice([dice.choice(tables), "outbox._outboxes"]))

    def _undo_later(self, fault: Fault, statement: str) -> None:
        """Other faults strike meanwhile."""
        self.watch.later(fault.downtime / 2, lambda db: self._run(db, statement))

    def _run(self, db: Database, statement: str) -> None:
        """As a careful migration does: with a lock timeout, and again until it has its locks."""
        for _ in range(200):
            with suppress(errors.LockNotAvailable, errors.DeadlockDetected), db.connection.transaction():
                db.execute("SET LOCAL lock_timeout = '500ms'")
                db.execute(statement)
                return
        raise AssertionError(f"never got its locks: {statement}")


def _carried(db: Database) -> list[str]:
    """The outboxes whose events are all owed now. Nothing guards events that no stream asks for."""
    is_season = db.value("SELECT bool_or('seasonal.*' = ANY (event_types)) FROM outbox.streams")
    return [table for table in _OUTBOXES if is_season or table not in ("notes", "seasonal_event_outbox")]


def _set_event_types(patterns: list[str]) -> str:
    array = "{" + ",".join(patterns) + "}"
    return ";".join(
        f"SELECT outbox.alter_stream('{name}', event_types => '{array}')" for name in OUTBOX_STREAMS
    )
