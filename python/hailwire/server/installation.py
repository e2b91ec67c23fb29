"""The server's own files, and its secrets."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nacl.signing import SigningKey

from hailwire.drafts import remove_abandoned_drafts
from hailwire.process import lock_file, lock_folder, write_private
from hailwire.settings import OWNER_KEY_FILE, Settings, SetupError, read_text
from hailwire.store.engine import open_engine, sqlite_file

SERVER_KEY_FILE = "server.key"


@contextmanager
def hold_files(settings: Settings) -> Iterator[None]:
    """The data folder, and an SQLite database that lies outside it, are for one process."""
    with lock_folder(settings.data), ExitStack() as stack:
        if settings.database and (
            file := sqlite_file(open_engine(settings.database, settings.data))
        ):
            advice = "several need PostgreSQL and a broker"
            stack.enter_context(lock_file(Path(f"{file}.lock"), f"the database {file}", advice))
        remove_abandoned_drafts(settings.data)
        yield


def load_server_keys(settings: Settings) -> list[SigningKey]:
    """The key in use and, during a rotation, another that is accepted too."""
    path = settings.data / SERVER_KEY_FILE
    if not (settings.server_key or path.exists()):
        write_private(path, bytes(SigningKey.generate()).hex() + "\n")
    seeds = dict.fromkeys((settings.server_key or read_text(path)).replace(",", " ").split())
    try:
        if len(keys := [SigningKey(bytes.fromhex(seed)) for seed in seeds]) in (1, 2):
            return keys
    except ValueError:
        pass
    raise SetupError(
        f"{'server_key' if settings.server_key else path} must be 64 hexadecimal digits, as from "
        "`openssl rand -hex 32`, or two such keys with a comma between them"
    )


def save_owner_key(data: Path, secret: str) -> None:
    path = data / OWNER_KEY_FILE
    if not path.exists() or path.read_bytes().strip() != secret.encode():
        write_private(path, secret + "\n")
