"""Staging folders for unfinished exports and backups, and for Copilot's chats.

They must never be left behind, since they would keep data that is later forgotten.
"""

import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = ".hailwire-draft-"


@contextmanager
def staging_folder(parent: Path, data: Path | None = None) -> Iterator[Path]:
    """A temporary folder in `parent`.

    If this process is killed, the folder is removed by the next use of `parent`, or by the next
    server to start on `data`.
    """
    remove_abandoned_staging(parent)
    folder = parent.absolute() / f"{PREFIX}{secrets.token_hex(8)}"
    with ExitStack() as stack:
        stack.callback(_remove, folder)
        folder.mkdir(mode=0o700)
        stack.enter_context(FileLock(folder / "lock"))
        if data:
            with suppress(OSError):  # A backup needs no right to write there.
                (pointer := data / f"{folder.name}.path").write_bytes(os.fsencode(folder.parent))
                stack.callback(pointer.unlink, missing_ok=True)
        (content := folder / "content").mkdir(mode=0o700)
        stack.callback(_remove, content)  # Before the pointer file that leads to it.
        yield content


def remove_abandoned_staging(place: Path) -> None:
    """Removes the abandoned folders in `place`, and those that pointer files there lead to."""
    for found in list(place.glob(f"{PREFIX}*")):
        # The lock's Timeout is an OSError, and means that the folder is still in use.
        with suppress(OSError):
            if _is_a_strangers(found):
                continue
            is_pointer = found.suffix == ".path"
            folder = Path(os.fsdecode(found.read_bytes())) / found.stem if is_pointer else found
            if (folder / "content").exists():
                with FileLock(folder / "lock", timeout=0):
                    shutil.rmtree(folder / "content")
                _remove(folder)
            if is_pointer:
                found.unlink()


def _is_a_strangers(path: Path) -> bool:
    """In a folder that anyone may write to, another user's link could lead anywhere."""
    is_public = bool(path.parent.stat().st_mode & stat.S_IWOTH)
    return sys.platform != "win32" and is_public and path.lstat().st_uid != os.geteuid()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
