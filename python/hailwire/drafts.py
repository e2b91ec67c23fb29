"""Folders for copies that are not whole yet. One left behind would outlive forgetting."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = ".hailwire-draft-"


@contextmanager
def draft_folder(parent: Path, data: Path | None = None) -> Iterator[Path]:
    """If this process is killed, the next draft in `parent` or server on `data` removes it."""
    remove_abandoned_drafts(parent)
    folder = parent.absolute() / f"{PREFIX}{secrets.token_hex(8)}"
    with ExitStack() as stack:
        stack.callback(_remove, folder)
        folder.mkdir(mode=0o700)
        stack.enter_context(FileLock(folder / "lock"))
        if data:
            with suppress(OSError):  # A backup needs no right to write there.
                (note := data / f"{folder.name}.path").write_bytes(os.fsencode(folder.parent))
                stack.callback(note.unlink, missing_ok=True)
        (content := folder / "content").mkdir(mode=0o700)
        stack.callback(_remove, content)  # Before the note that leads to it.
        yield content


def remove_abandoned_drafts(place: Path) -> None:
    """Those in this folder, and those that a note in it leads to."""
    for found in list(place.glob(f"{PREFIX}*")):
        # The lock's Timeout is an OSError, and means that the draft is still being written.
        with suppress(OSError):
            is_note = found.suffix == ".path"
            folder = Path(os.fsdecode(found.read_bytes())) / found.stem if is_note else found
            if (folder / "content").exists():
                with FileLock(folder / "lock", timeout=0):
                    shutil.rmtree(folder / "content")
                _remove(folder)
            if is_note:
                found.unlink()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
