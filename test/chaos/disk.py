"""A disk of its own for a server's WAL, which can be made small."""

import atexit
import shutil
from pathlib import Path

from harness.cluster import Cluster
from harness.machine import give_to_server, run, server_folder

MB = 1 << 20
_ROOMY = 2048 * MB


class Disk:
    """A tmpfs where this process may mount one. Elsewhere a plain folder, which refuses no write."""

    def __init__(self, stopped: Cluster) -> None:
        self.folder = server_folder()
        atexit.register(self.destroy)
        try:
            run("mount", "-t", "tmpfs", "-o", f"size={_ROOMY},mode=700", "pg_outbox-chaos", self.folder)
            self.is_mounted = True
        except (RuntimeError, FileNotFoundError):
            self.is_mounted = False
        give_to_server(self.folder)
        wal = stopped.data / "pg_wal"
        run("mv", wal, self.folder)
        wal.symlink_to(self.folder / "pg_wal")

    def resize(self, size: int = _ROOMY) -> None:
        if self.is_mounted:
            run("mount", "-o", f"remount,size={size}", self.folder)

    @property
    def used(self) -> int:
        return sum(_size(file) for file in (self.folder / "pg_wal").iterdir())

    def destroy(self) -> None:
        atexit.unregister(self.destroy)
        if self.is_mounted:
            run("umount", "--lazy", self.folder)  # the server's last processes may still be leaving
        shutil.rmtree(self.folder, ignore_errors=True)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0
