"""Opens a database with the settings that make a commit durable."""

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from hailwire.settings import SetupError
from hailwire.store.sql import execute_directly
from hailwire.store.stalls import track_connections

READER_COUNT = 4
SQLITE_FILE = "hailwire.db"

# A connection to a machine that has vanished fails within half a minute.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


def open_engine(database: str | None, data: Path) -> Engine:
    url = _parse(database) if database else URL.create("sqlite", database=str(data / SQLITE_FILE))
    # hide_parameters keeps users' content out of logged errors.
    options: dict[str, Any] = {"pool_size": READER_COUNT + 3, "hide_parameters": True}
    if url.drivername == "sqlite":
        engine = create_engine(url, connect_args={"timeout": 30}, **options)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    timeouts = {name: each for name, each in _POSTGRES_TIMEOUTS.items() if name not in url.query}
    try:
        engine = create_engine(url, connect_args=timeouts, **options)
    except ImportError as error:
        raise SetupError("PostgreSQL needs Hailwire's `postgres` extra to be installed") from error
    track_connections(engine)
    return engine


def sqlite_file(engine: Engine) -> Path | None:
    return Path(engine.url.database or "") if engine.dialect.name == "sqlite" else None


def begin_writing(connection: Connection) -> None:
    """Takes SQLite's write lock at once; its driver would leave savepoints and DDL outside."""
    if not connection.in_transaction():
        connection.begin()
    if connection.dialect.name == "sqlite":
        execute_directly(connection, "BEGIN IMMEDIATE")


def _parse(database: str) -> URL:
    try:
        url = make_url(database)
    except (ArgumentError, ValueError):
        url = None
    if url and url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url and url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise SetupError("database must look like postgresql://USER@HOST/NAME or sqlite:///FILE")


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None
    # The folder may be one that all can read. The WAL takes the same mode as this file.
    file = Path(connection.execute("PRAGMA database_list").fetchall()[0][2])
    with suppress(OSError):  # It belongs to another user, or is read-only.
        if (status := file.stat()).st_mode & 0o007:
            file.chmod(status.st_mode & (0o770 if status.st_size else 0o700))
    # So that the file can shrink. Only a new file can take this, and on another it would write.
    if connection.execute("PRAGMA page_count").fetchall() == [(0,)]:
        connection.execute("PRAGMA auto_vacuum=INCREMENTAL")
    # On macOS only fullfsync reaches the disk.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
