"""A cluster that holds workload.sql, with its outbox registered."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.cluster import Cluster, Settings
from harness.database import Database
from harness.releases import ReleasedCluster

EVENT_TYPE = "order.created"
PUBLICATION = "orders"


@contextmanager
def order_database(
    settings: Settings,
    plugins: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    release: str | None = None,
) -> Iterator[Database]:
    # Vacuum and checkpoints would land in one contender's turn.
    quiet = {"autovacuum": "off", "checkpoint_timeout": "1h", "max_wal_size": "20GB"}
    realistic = {"fsync": "on", "shared_buffers": "256MB"}
    chosen = {**quiet, **realistic, **settings}
    with (
        ReleasedCluster(release, chosen) if release else Cluster(chosen, plugins=plugins, env=env) as cluster
    ):
        db = cluster.create_database()
        db.execute(Path(__file__).with_name("workload.sql").read_text())
        db.execute(
            """SELECT outbox.register_table('order_outbox', %s,
                                            key_column => 'key', time_column => 'occurred_at')""",
            [EVENT_TYPE],
        )
        db.execute(f"CREATE PUBLICATION {PUBLICATION} FOR TABLE order_outbox")
        yield db


def load_orders(db: Database, events: int) -> None:
    with db.connect() as loader:
        loader.execute("SET synchronous_commit = off")
        loader.execute("CALL load_orders(%s::int)", [events])
        loader.execute("CHECKPOINT")
