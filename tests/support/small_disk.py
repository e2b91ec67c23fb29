"""A real file system that a test can fill without touching the machine's disks."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

MOUNT = 'mount -t tmpfs -o "size=$1m" small "$0" && echo mounted && read _'


class SmallDisk:
    def __init__(self, path, holder_pid):
        self.path = path
        """Where it is for commands that begin with `enter`."""
        self.enter = ["nsenter", f"--target={holder_pid}", "-U", "-m", "--preserve-credentials"]
        self._from_outside = Path(f"/proc/{holder_pid}/root{path}")
        self._filler = self._from_outside / "filler"

    @property
    def free_bytes(self):
        return shutil.disk_usage(self._from_outside).free

    def __truediv__(self, name):
        return self._from_outside / name

    def fill(self, leaving=0):
        """As another program would."""
        with self._filler.open("ab", buffering=0) as file, suppress(OSError):
            file.write(bytes(max(0, self.free_bytes - leaving)))

    def empty(self):
        os.truncate(self._filler, 0)


@contextmanager
def small_disk(path, megabytes):
    """A tmpfs in a mount namespace of its own, which lasts as long as the block."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("a small disk needs unshare and nsenter")
    path.mkdir()
    command = ["unshare", "-Urm", "sh", "-c", MOUNT, str(path), str(megabytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("a small disk needs user and mount namespaces")
        yield SmallDisk(path, holder.pid)
