"""Files in SQL, a row to a part."""

import time

import sqlalchemy as sa
from sqlalchemy import Connection

from hailwire.rpc.auth.identity import Identity
from hailwire.rpc.errors import FailedPrecondition, NotFound, OutOfRange, ResourceExhausted
from hailwire.services.files import quota
from hailwire.services.files.access import may_change, may_read
from hailwire.store.schema import metadata
from hailwire.store.statements import Statement
from hailwire.v1.file_pb2 import File, UploadFileRequest

MAX_FILE_BYTES = 2**30
UPLOAD_SECONDS = 24 * 3600
TEMPORARY_SECONDS = 3600
SCANNED_ROWS = 1000

files = sa.Table(
    "files",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("expire_seconds", sa.BigInteger, index=True),  # Null for a file that stays.
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.Column("task_id", sa.Text),  # The task that it expires with. Null if there is none.
)
parts = sa.Table(
    "file_parts",
    metadata,
    sa.Column("file_id", sa.Text, primary_key=True),
    sa.Column("end_bytes", sa.BigInteger, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

_BY_ID = Statement(
    sa.select(files.c.body).filter_by(space=sa.bindparam("space"), id=sa.bindparam("id"))
)


def create(
    connection: Connection,
    space: str,
    file: File,
    first: UploadFileRequest,
    task_id: str | None,
    quota_bytes: int,
) -> File:
    quota.take(connection, space, quota.FILE_OVERHEAD_BYTES, quota_bytes)
    connection.execute(
        sa.insert(files).values(
            space=space, id=file.id, task_id=task_id, body=file.SerializeToString()
        )
    )
    return write(connection, space, file.id, first, quota_bytes)


def write(
    connection: Connection,
    space: str,
    file_id: str,
    part: UploadFileRequest,
    quota_bytes: int,
    is_untrusted: bool = False,
) -> File:
    file, data = _get(connection, space, file_id), part.data
    end = part.offset_bytes + len(data)
    if end > MAX_FILE_BYTES:
        raise ResourceExhausted("a file is at most 1 GiB")
    stored = sa.select(parts.c.data).filter_by(file_id=file_id, end_bytes=end)
    if end <= file.size_bytes and (connection.scalar(stored) == data if data else file.is_complete):
        return file
    if file.is_complete:
        raise FailedPrecondition(f"file {file_id} is complete, and cannot change")
    if part.offset_bytes != file.size_bytes:
        raise OutOfRange(f"the next part of file {file_id} must start at {file.size_bytes}")
    if data:
        quota.take(connection, space, len(data), quota_bytes)
        connection.execute(sa.insert(parts).values(file_id=file_id, end_bytes=end, data=data))
    file.size_bytes, file.is_complete = end, not part.has_more
    file.is_untrusted |= is_untrusted
    expiry = None if file.is_complete else file.create_time.seconds + UPLOAD_SECONDS
    if file.is_temporary:
        expiry = int(time.time()) + TEMPORARY_SECONDS
    changes = {"body": file.SerializeToString(), "expire_seconds": expiry}
    connection.execute(sa.update(files).filter_by(space=space, id=file_id).values(changes))
    return file


def readable(connection: Connection, space: str, file_id: str, reader: Identity) -> File:
    if not may_read(reader, file := _get(connection, space, file_id)):
        raise _unknown(file_id)
    return file


def _get(connection: Connection, space: str, file_id: str) -> File:
    if not (row := _BY_ID.first(connection, space=space, id=file_id)):
        raise _unknown(file_id)
    return File.FromString(row[0])


def _unknown(file_id: str) -> NotFound:
    return NotFound(f"this space has no file {file_id!r} that this key may read")


def read(connection: Connection, file_id: str, offset: int) -> bytes:
    """From the offset to the end of its part."""
    later = sa.select(parts).filter_by(file_id=file_id).where(parts.c.end_bytes > offset)
    row = connection.execute(later.order_by(parts.c.end_bytes).limit(1)).first()
    if row is None:
        raise NotFound(f"file {file_id} has just been deleted")
    return bytes(row.data[offset - row.end_bytes :])


def page(connection: Connection, space: str, after: str, size: int, reader: Identity) -> list[File]:
    """It reads on until the page is full, since a page token must not name another key's file."""
    found: list[File] = []
    query = sa.select(files.c.body).filter_by(space=space).order_by(files.c.id)
    count = size
    while len(found) < size:
        bodies = connection.scalars(query.where(files.c.id > after).limit(count))
        batch = [*map(File.FromString, bodies)]
        found += (each for each in batch if may_change(reader, each))
        if len(batch) < count:
            break
        after, count = batch[-1].id, SCANNED_ROWS
    return found[:size]


def expired(connection: Connection, least_expiry: float) -> list[tuple[str, str]]:
    """Their spaces and ids. A temporary file also counts if it expires before `least_expiry`."""
    now = time.time()
    query = sa.select(files).where(files.c.expire_seconds < max(now, least_expiry))
    return [
        (row.space, row.id)
        for row in connection.execute(query)
        if row.expire_seconds < now or File.FromString(row.body).is_temporary
    ]


def remove(connection: Connection, space: str, file_id: str) -> None:
    size_bytes = _get(connection, space, file_id).size_bytes
    quota.give_back(connection, space, size_bytes + quota.FILE_OVERHEAD_BYTES)
    connection.execute(sa.delete(files).filter_by(space=space, id=file_id))
    connection.execute(sa.delete(parts).filter_by(file_id=file_id))
