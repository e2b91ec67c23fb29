"""A backup is a data folder: the keys, and an SQLite copy of the database of whichever kind."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, Engine, delete, exists, select, update

from hailwire.rpc.auth.server_key_file import SERVER_KEY_FILE, load_server_keys
from hailwire.rpc.content import FINAL_STATES
from hailwire.server.installation import hold_files
from hailwire.server.reconcile_restore import mismatch, reapply_erasures, reapply_revocations
from hailwire.services.bus.tables import brokers_in_use
from hailwire.services.keys import server_keys
from hailwire.services.keys.sessions import sessions
from hailwire.services.registry.records import agents
from hailwire.services.schedules.records import schedules
from hailwire.services.tasks.storage.tables import tasks
from hailwire.services.toolkit_records import is_login, toolkit_records
from hailwire.settings import OWNER_KEY_FILE, Settings, SetupError
from hailwire.staging import staging_folder
from hailwire.store.database_copy import copy_database, snapshot
from hailwire.store.engine import open_engine, sqlite_file
from hailwire.store.locks import is_in_use
from hailwire.store.migrate import opened, revision_of, where

KEY_FILES = (SERVER_KEY_FILE, OWNER_KEY_FILE)


class Place(NamedTuple):
    """An installation's data. With no `database`, that is the SQLite file in the folder."""

    database: str | None
    data: Path

    def __str__(self) -> str:
        return where(open_engine(*self)) if self.database else str(self.data)


@dataclass
class Restored:
    paused: list[str] = field(default_factory=list)
    carried: Counter[str] = field(default_factory=Counter)
    """How many things of each sort were revoked or erased since the backup, and stay so."""


def back_up(settings: Settings, folder: Path) -> None:
    if folder.exists():
        raise SetupError(f"{folder} is there already; name a new folder")
    _require_key(settings, settings.data)
    with _explained(), staging_folder(folder.absolute().parent, settings.data) as draft:
        _copy((settings.database, settings.data), (None, draft), _leave_logins_out)
        _copy_secrets(settings.data, draft, without="tokens")
        draft.rename(folder)


def _leave_logins_out(backup: Connection) -> None:
    """The key that decrypts them would lie beside them."""
    backup.execute(delete(toolkit_records).where(is_login))


def find_newer(folder: Path, places: Iterable[Place]) -> Place | None:
    """The first that holds a later state of the backup's installation."""
    with _reading(Place(None, folder)) as backup:
        for place in places:
            with suppress(SetupError), _reading(place) as newer:
                if place.data.resolve() != folder.resolve() and not mismatch(backup, newer):
                    return place
    return None


def restore(
    folder: Path, settings: Settings, newer: Place | None = None, undoes_erasures: bool = False
) -> Restored:
    """Without `newer`, all that was revoked or erased since the backup comes back."""
    restored = Restored()
    _require_key(settings, folder)
    # The newer folder has the server key in use.
    has_files = newer and any((newer.data / name).exists() for name in KEY_FILES)
    files = newer.data if newer and has_files else folder

    def amend(connection: Connection) -> None:
        if newer:
            with _reading(newer) as later:
                if fault := mismatch(connection, later):
                    raise SetupError(f"the data at {newer} {fault}; nothing was restored")
                restored.carried += reapply_revocations(connection, later)
                if not undoes_erasures:
                    restored.carried += reapply_erasures(connection, later)
        _require_own_key(connection, settings, folder, files)
        connection.execute(delete(sessions))  # Their owners may have signed out since.
        connection.execute(delete(brokers_in_use))  # A backup has no events of a broker.
        restored.paused = _pause_if_work_waits(connection)

    with _explained(), hold_files(settings):
        own_key, its_key = (each / SERVER_KEY_FILE for each in (settings.data, files))
        if own_key.exists() and its_key.exists() and own_key.read_bytes() != its_key.read_bytes():
            raise SetupError(f"{settings.data} belongs to another installation; give a new --data")
        _copy((None, folder), (settings.database, settings.data), amend)
        if files.resolve() != settings.data.resolve():
            _copy_secrets(files, settings.data)
    return restored


def _require_own_key(connection: Connection, settings: Settings, folder: Path, files: Path) -> None:
    _require_key(settings, files)
    keys = load_server_keys(settings.model_copy(update={"data": files}))
    has_key = select(exists(select(server_keys.server_keys)))  # Not after forget-server-key.
    if connection.scalar(has_key) and not server_keys.knows_any(connection, keys):
        origin = "HAILWIRE_SERVER_KEY" if settings.server_key else files / SERVER_KEY_FILE
        raise SetupError(
            f"{folder} was not made with the key in {origin}, or that key has been retired since; "
            "set HAILWIRE_SERVER_KEY to the installation's key"
        )


def _pause_if_work_waits(connection: Connection) -> list[str]:
    """That work may have been done since the backup, and must not be done again unasked."""
    waiting = exists().where(tasks.c.state.not_in(FINAL_STATES)) | exists(select(schedules))
    if not connection.scalar(select(waiting)):
        return []
    connection.execute(update(agents).values(paused=True))
    return sorted(set(connection.scalars(select(agents.c.name))))


def move_database(settings: Settings, database: str) -> None:
    _require_key(settings, settings.data)
    with _stopped(settings):  # Otherwise the copy would lack what a server does meanwhile.
        _copy((settings.database, settings.data), (database, settings.data))


def forget_server_key(settings: Settings) -> None:
    with _stopped(settings) as engine, opened(engine) as connection:
        if revision_of(connection):
            server_keys.forget(connection)


@contextmanager
def _stopped(settings: Settings) -> Iterator[Engine]:
    with hold_files(settings), _engine(settings.database, settings.data, must_exist=True) as engine:
        if engine.dialect.name == "postgresql" and is_in_use(engine):
            raise SetupError("a server is using this database; stop them all first")
        yield engine


def _copy(
    source: tuple[str | None, Path],
    target: tuple[str | None, Path],
    amend: Callable[[Connection], None] = lambda _: None,
) -> None:
    with _engine(*source, must_exist=True) as reading, _engine(*target) as writing:
        copy_database(reading, writing, amend)


def _copy_secrets(source: Path, target: Path, without: str = "") -> None:
    for name in KEY_FILES:
        if (source / name).exists():
            shutil.copy(source / name, target / name)
    if (source / "mcp").is_dir():  # What no server has moved to the database yet.
        ignore = shutil.ignore_patterns(without)
        shutil.copytree(source / "mcp", target / "mcp", ignore=ignore, dirs_exist_ok=True)


def _require_key(settings: Settings, folder: Path) -> None:
    if not (settings.server_key or (folder / SERVER_KEY_FILE).exists()):
        raise SetupError(
            f"{folder} is neither a data folder nor a backup: it lacks {SERVER_KEY_FILE}, "
            "and HAILWIRE_SERVER_KEY is not set"
        )


@contextmanager
def _engine(database: str | None, data: Path, must_exist: bool = False) -> Iterator[Engine]:
    engine = open_engine(database, data)
    if must_exist and (file := sqlite_file(engine)) and not file.exists():  # Opening would make it.
        raise SetupError(f"there is no database at {file}; is the setting `database` missing?")
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def _reading(place: Place) -> Iterator[Connection]:
    with _engine(*place, must_exist=True) as engine, snapshot(engine) as connection:
        yield connection


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot copy: {error}") from None
