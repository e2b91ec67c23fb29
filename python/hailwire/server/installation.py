"""The server's own files, and its secrets."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hailwire.process import lock_file, lock_folder, write_private
from hailwire.settings import OWNER_KEY_FILE, Settings, SetupError, split_address
from hailwire.staging import remove_abandoned_staging
from hailwire.store.engine import open_engine, sqlite_file


@contextmanager
def hold_files(settings: Settings) -> Iterator[None]:
    """The data folder, and an SQLite database that lies outside it, are for one process."""
    with lock_folder(settings.data), ExitStack() as stack:
        if settings.database and (
            file := sqlite_file(open_engine(settings.database, settings.data))
        ):
            advice = "several need PostgreSQL"
            stack.enter_context(lock_file(Path(f"{file}.lock"), f"the database {file}", advice))
        remove_abandoned_staging(settings.data)
        with suppress(FileNotFoundError):  # A container may have no temporary folder.
            remove_abandoned_staging(Path(tempfile.gettempdir()))
        yield


def check_workers(settings: Settings) -> None:
    if settings.workers == 1:
        return
    if sqlite_file(open_engine(settings.database, settings.data)):
        raise SetupError("several workers need PostgreSQL; set --database, or leave --workers out")
    if not sys.platform.startswith("linux"):
        raise SetupError(
            "several workers need Linux, which spreads a port's connections over processes; "
            "start several servers on ports of their own instead"
        )
    if settings.peer and split_address(settings.peer)[1] + settings.workers > 65536:
        raise SetupError("each worker takes the next port after --peer; pick a lower one")


def save_owner_key(data: Path, secret: str) -> None:
    path = data / OWNER_KEY_FILE
    if not path.exists() or path.read_bytes().strip() != secret.encode():
        write_private(path, secret + "\n")
