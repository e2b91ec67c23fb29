"""Opens a database with the settings that make a commit durable."""

import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from hailwire.rpc.errors import Unavailable
from hailwire.settings import SetupError
from hailwire.store.sql import execute_directly

READER_COUNT = 4
SQLITE_FILE = "hailwire.db"

_LOCK_NOT_AVAILABLE = "55P03"
_LOCKING = (
    # So that a machine that has lost power gives the lock up within half a minute.
    "SET tcp_keepalives_idle = 10",
    "SET tcp_keepalives_interval = 5",
    "SET tcp_keepalives_count = 3",
    "SET LOCAL lock_timeout = '2s'",  # A server that was just killed may still have it.
    "SELECT pg_advisory_lock(1212238156, hashtext(current_schema()))",
)


def open_engine(database: str | None, data: Path) -> Engine:
    url = _parse(database) if database else URL.create("sqlite", database=str(data / SQLITE_FILE))
    # hide_parameters keeps users' content out of logged errors.
    options: dict[str, Any] = {"pool_size": READER_COUNT + 3, "hide_parameters": True}
    if url.drivername == "sqlite":
        engine = create_engine(url, connect_args={"timeout": 30}, **options)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    try:
        return create_engine(url, connect_args={"connect_timeout": 10}, **options)
    except ImportError as error:
        raise SetupError("PostgreSQL needs Hailwire's `postgres` extra to be installed") from error


def begin_writing(connection: Connection) -> None:
    """Takes SQLite's write lock at once; its driver would leave savepoints and DDL outside."""
    if not connection.in_transaction():
        connection.begin()
    if connection.dialect.name == "sqlite":
        execute_directly(connection, "BEGIN IMMEDIATE")


def connect_as_writer(engine: Engine) -> Connection:
    """On PostgreSQL it holds a lock while it lasts, so two servers never run the same tasks."""
    connection = engine.connect()
    if engine.dialect.name == "postgresql":
        try:
            with connection.begin():
                for statement in _LOCKING:
                    connection.exec_driver_sql(statement)
        except DBAPIError as error:
            connection.invalidate()
            connection.close()
            if getattr(error.orig, "sqlstate", "") == _LOCK_NOT_AVAILABLE:
                raise Unavailable("another server is using this database; stop it first") from None
            raise
    return connection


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
    # On macOS only fullfsync reaches the disk.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
