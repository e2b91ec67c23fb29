"""A running total of the size of each space's files, so that a check reads one row."""

import sqlalchemy as sa
from sqlalchemy import Connection

from hailwire.rpc.errors import ResourceExhausted
from hailwire.store.schema import metadata
from hailwire.store.statements import Statement

# What each file counts beyond its data, or empty files could fill the disk.
FILE_OVERHEAD_BYTES = 1024

file_totals = sa.Table(
    "file_totals",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
)

_ADD = Statement(
    lambda insert: (
        insert(file_totals)
        .values(space=sa.bindparam("name"), size_bytes=sa.bindparam("added"))
        .on_conflict_do_update(
            index_elements=["space"],
            set_={"size_bytes": file_totals.c.size_bytes + sa.bindparam("added")},
        )
        .returning(file_totals.c.size_bytes)
    )
)


def take(connection: Connection, space: str, size_bytes: int, max_bytes: int) -> None:
    if _ADD.first(connection, name=space, added=size_bytes)[0] > max_bytes:
        raise ResourceExhausted(
            f"the files of space {space!r} would pass its quota of {max_bytes / 2**30:g} GiB; "
            "delete some, or raise the server's setting file_quota_gigabytes"
        )


def give_back(connection: Connection, space: str, size_bytes: int) -> None:
    _ADD.first(connection, name=space, added=-size_bytes)
