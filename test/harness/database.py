"""One database of a cluster, through a connection that comes back after a restart."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import sql
from psycopg.abc import Params
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row

from harness.waiting import wait_until

if TYPE_CHECKING:
    from harness.cluster import Cluster

Query = str | sql.SQL | sql.Composed


class Database:
    def __init__(self, cluster: Cluster, name: str, user: str = "postgres") -> None:
        self.cluster = cluster
        self.name = name
        self.user = user
        self.notices: list[str] = []
        self._connection: psycopg.Connection[Any] | None = None
        self._incarnation = cluster.incarnation
        self._sessions: list[Database] = []

    @property
    def dsn(self) -> str:
        return psycopg.conninfo.make_conninfo(
            host=str(self.cluster.folder), port=self.cluster.port, dbname=self.name, user=self.user
        )

    @property
    def connection(self) -> psycopg.Connection[Any]:
        """In autocommit mode: use BEGIN, or `with db.connection.transaction()`."""
        if self._connection and self._incarnation != self.cluster.incarnation:
            was_in_transaction = self._connection.info.transaction_status == TransactionStatus.INTRANS
            self._connection.close()
            # On a new connection, its COMMIT would succeed.
            if was_in_transaction:
                raise psycopg.OperationalError("a restart of the server ended the transaction")
        if self._connection is None or self._connection.closed:
            self._incarnation = self.cluster.incarnation
            self._connection = psycopg.connect(
                self.dsn, autocommit=True, client_encoding="UTF8", prepare_threshold=None
            )
            self._connection.add_notice_handler(self._note)
        return self._connection

    def _note(self, notice: psycopg.errors.Diagnostic) -> None:
        parts = (f"{notice.severity}:", notice.message_primary, notice.message_detail, notice.message_hint)
        self.notices.append(" ".join(part for part in parts if part))

    def connect(self, user: str | None = None) -> Database:
        """Another session, which is closed with this one at the latest."""
        session = Database(self.cluster, self.name, user or self.user)
        self._sessions.append(session)
        return session

    def close(self) -> None:
        for session in self._sessions:
            session.close()
        if self._connection:
            self._connection.close()

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def execute(self, query: Query, params: Params | None = None) -> psycopg.Cursor[Any]:
        """Without `params`, the query may hold several statements, and % needs no escaping."""
        return self.connection.execute(query, params)

    def rows(self, query: Query, params: Params | None = None) -> list[tuple[Any, ...]]:
        return self.execute(query, params).fetchall()

    def column(self, query: Query, params: Params | None = None) -> list[Any]:
        return [row[0] for row in self.rows(query, params)]

    def value(self, query: Query, params: Params | None = None) -> Any:
        """The first column of the first row, or None if there is no row."""
        row = self.execute(query, params).fetchone()
        return row[0] if row else None

    def dicts(self, query: Query, params: Params | None = None) -> list[dict[str, Any]]:
        return self.connection.cursor(row_factory=dict_row).execute(query, params).fetchall()

    def status(self, stream: str) -> dict[str, Any]:
        rows = self.dicts("SELECT * FROM outbox.status WHERE stream = %s", [stream])
        if not rows:
            raise LookupError(f"outbox.status has no stream {stream!r}")
        return rows[0]

    def wait_for_state(self, stream: str, state: str, timeout: float = 30) -> dict[str, Any]:
        """Return the stream's status once it shows `state`."""
        return wait_until(
            lambda: status if (status := self.status(stream))["state"] == state else None,
            timeout,
            lambda: f"waited for {state!r}, and the status is {self.status(stream)}",
        )

    def wait_for_delivery(self, stream: str, timeout: float = 30) -> None:
        query = "SELECT outbox.wait_for_delivery(%s, make_interval(secs => %s))"
        if not self.value(query, [stream, timeout]):
            raise AssertionError(f"not delivered after {timeout} s: {self.status(stream)}")

    def drop(self) -> None:
        """Drop the database, whatever sessions, prepared transactions, streams and slots it has."""
        self.close()
        with self.cluster.database() as admin:
            if not admin.value("SELECT true FROM pg_database WHERE datname = %s", [self.name]):
                return
            self._release()
            admin.execute(
                sql.SQL("ALTER DATABASE {} ALLOW_CONNECTIONS false").format(sql.Identifier(self.name))
            )
            wait_until(lambda: self._try_to_drop(admin))

    def _release(self) -> None:
        with self.cluster.database(self.name) as session:
            for gid in session.column(
                "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"
            ):
                session.execute(sql.SQL("ROLLBACK PREPARED {}").format(gid))
            session.execute("SET statement_timeout = '10s'")
            # The extension may be gone, or broken on purpose.
            with suppress(psycopg.Error):
                session.execute("SELECT outbox.drop_stream(stream, force => true) FROM outbox.status")

    def _try_to_drop(self, admin: Database) -> bool:
        # FORCE looks for active slots before it ends their owners.
        admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [self.name]
        )
        try:
            admin.execute(sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(self.name)))
        except psycopg.errors.ObjectInUse:
            return False
        return True
