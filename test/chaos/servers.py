"""A primary with its synchronous standby, whose roles change, and the logs of all that have served."""

from pathlib import Path

from chaos.disk import MB, Disk
from harness.cluster import Cluster
from harness.database import Database
from harness.waiting import wait_until

DATABASE = "chaos"
PATIENCE = 120
MAX_RETAINED_WAL = 32 * MB

SETTINGS = {
    # The sooner horizons and retention follow delivery, the less a later catch-up can cover up a loss.
    "outbox.horizon_interval": "100ms",
    "outbox.retention_interval": "1s",
    "outbox.max_retained_wal": f"{MAX_RETAINED_WAL // MB}MB",
    "logical_decoding_work_mem": "64kB",
    "deadlock_timeout": "200ms",
    "max_wal_size": "32MB",
    "min_wal_size": "32MB",
    "wal_keep_size": "48MB",
    "wal_retrieve_retry_interval": "50ms",
    "log_min_error_statement": "panic",
    "log_timezone": "UTC",
}


class Servers:
    def __init__(self) -> None:
        self.disks: dict[Cluster, Disk] = {}
        self.primary = self._new_server()
        self.standby: Cluster | None = None
        self.logs: list[str] = []  # of the servers that are gone

    def __enter__(self) -> "Servers":
        self.primary.start()
        with self.primary.create_database(DATABASE) as db:
            db.execute(Path(__file__).with_name("schema.sql").read_text())
        return self

    def __exit__(self, *_: object) -> None:
        if self.standby:
            self._retire(self.standby)
        self._retire(self.primary)

    def connect(self) -> Database:
        return self.primary.database(DATABASE)

    def ensure_standby(self) -> Cluster:
        if not self.standby:
            self.standby = self._new_server(self.primary)
            self.standby.start()
            self.primary.reload({"synchronous_standby_names": "*"})
            with self.connect() as db:
                db.execute("CHECKPOINT")  # commits wait only once the checkpointer has read the setting
        return self.standby

    def synchronize(self) -> None:
        """A restart shows commits that the standby has yet to get. After this, it has all that is visible."""
        self.ensure_standby()
        query = "SELECT flush_lsn >= %s::pg_lsn FROM pg_stat_replication WHERE sync_state = 'sync'"
        with self.connect() as db:
            wait_until(lambda: db.value(query, ["0/0"]), PATIENCE)
            position = db.value("SELECT pg_current_wal_flush_lsn()")
            wait_until(lambda: db.value(query, [position]), PATIENCE)

    def fail_over(self) -> None:
        old, new = self.primary, self.ensure_standby()
        old.stop("immediate")
        new.promote()
        self.primary, self.standby = new, None
        self._retire(old)

    def _new_server(self, primary: Cluster | None = None) -> Cluster:
        cluster = Cluster(SETTINGS, primary=primary)
        self.disks[cluster] = Disk(cluster)
        return cluster

    def _retire(self, cluster: Cluster) -> None:
        self.logs.append(cluster.log())
        cluster.destroy()
        self.disks.pop(cluster).destroy()
