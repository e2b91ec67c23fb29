"""The little SQL that differs between SQLite and PostgreSQL."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Table
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

ROWS_PER_STATEMENT = 500


def upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]


def insert_rows(
    connection: Connection,
    table: Table,
    rows: Sequence[tuple[Any, ...]],
    or_update: Sequence[str] = (),
    or_skip: bool = False,
) -> None:
    """Rows have every column, in order. On a repeated `id`, the columns `or_update` are changed.

    A few long statements, because the driver gives up the GIL at each row of an `executemany`,
    and a busy server is slow to give it back.
    """
    mark = "?" if connection.dialect.name == "sqlite" else "%s"
    for start in range(0, len(rows), ROWS_PER_STATEMENT):
        some = rows[start : start + ROWS_PER_STATEMENT]
        statement = _insert_statement(table, len(some), mark, tuple(or_update))
        statement += " ON CONFLICT DO NOTHING" if or_skip else ""
        execute_directly(connection, statement, tuple(itertools.chain.from_iterable(some)))


def execute_directly(connection: Connection, statement: str, values: Any = ()) -> Any:
    """For the statements of every commit, where SQLAlchemy would cost as much as the disk."""
    driver: Any = connection.connection.driver_connection
    try:
        return driver.execute(statement, values)
    except connection.dialect.loaded_dbapi.Error as error:
        base = connection.dialect.loaded_dbapi.Error
        raise DBAPIError.instance(None, None, error, base) from None


@functools.lru_cache(maxsize=256)
def _insert_statement(table: Table, row_count: int, mark: str, or_update: tuple[str, ...]) -> str:
    names, row = ", ".join(table.columns.keys()), f"({', '.join([mark] * len(table.columns))})"
    changes = ", ".join(f"{name} = excluded.{name}" for name in or_update)
    ending = f" ON CONFLICT (id) DO UPDATE SET {changes}" if or_update else ""
    return f"INSERT INTO {table.name} ({names}) VALUES {', '.join([row] * row_count)}{ending}"
