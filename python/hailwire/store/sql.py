"""The little SQL that differs between SQLite and PostgreSQL."""

import itertools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Table
from sqlalchemy.dialects import postgresql, sqlite

ROWS_PER_STATEMENT = 500


def upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]


def insert_rows(
    connection: Connection,
    table: Table,
    rows: Sequence[tuple[Any, ...]],
    or_update: Sequence[str] = (),
) -> None:
    """Rows have every column, in order. On a repeated `id`, the columns `or_update` are changed.

    A few long statements, because the driver gives up the GIL at each row of an `executemany`,
    and a busy server is slow to give it back.
    """
    mark = "?" if connection.dialect.name == "sqlite" else "%s"
    names, row = ", ".join(table.columns.keys()), f"({', '.join([mark] * len(table.columns))})"
    changes = ", ".join(f"{name} = excluded.{name}" for name in or_update)
    ending = f" ON CONFLICT (id) DO UPDATE SET {changes}" if or_update else ""
    for start in range(0, len(rows), ROWS_PER_STATEMENT):
        some = rows[start : start + ROWS_PER_STATEMENT]
        statement = (
            f"INSERT INTO {table.name} ({names}) VALUES {', '.join([row] * len(some))}{ending}"
        )
        connection.exec_driver_sql(statement, tuple(itertools.chain.from_iterable(some)))
