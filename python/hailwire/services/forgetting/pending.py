"""What an erasure has yet to do once its transaction has committed, so that it outlasts a crash.

It needs the forgotten text, which is therefore sealed, and removed when the work is done.
"""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from nacl.secret import SecretBox
from sqlalchemy import Column, Connection, LargeBinary, Table, Text, delete, select

from hailwire.services.forgetting.quotes import Quotes
from hailwire.services.forgetting.readers import Readers
from hailwire.services.tasks.stored_tasks import StoredTasks
from hailwire.store.schema import metadata
from hailwire.store.scrubber import require_scrub
from hailwire.store.sql import insert_rows

pending_erasures = Table(
    "pending_erasures",
    metadata,
    Column("id", Text, primary_key=True),
    # A task to search again. Empty until the servers have said which tasks are running.
    Column("task_id", Text, primary_key=True),
    Column("space", Text, nullable=False),
    Column("sealed", LargeBinary, nullable=False),
)


@dataclasses.dataclass(frozen=True)
class Pending:
    id: str
    space: str
    quotes: Quotes
    readers: Readers
    caller_id: str
    """A task whose masked message goes when it has finished."""


class PendingErasures:
    def __init__(self, key: bytes) -> None:
        self._box = SecretBox(key)

    def add(self, connection: Connection, pending: Pending, task_id: str = "") -> None:
        readers = Readers(pending.space) if task_id else pending.readers
        plain = json.dumps([pending.quotes.dump(), readers.dump(), pending.caller_id])
        row = pending.id, task_id, pending.space, bytes(self._box.encrypt(plain.encode()))
        insert_rows(connection, pending_erasures, [row], or_skip=True)

    def narrow(self, connection: Connection, pending: Pending, task_ids: Iterable[str]) -> None:
        """Only these tasks are left to search."""
        if remove(connection, pending.id, ""):
            for task_id in task_ids:
                self.add(connection, pending, task_id)

    def get(self, connection: Connection, erasure_id: str, task_id: str) -> Pending | None:
        query = select(pending_erasures).filter_by(id=erasure_id, task_id=task_id)
        if not (row := connection.execute(query).first()):
            return None
        quotes, readers, caller_id = json.loads(self._box.decrypt(bytes(row.sealed)))
        return Pending(
            row.id, row.space, Quotes.load(quotes), Readers.load(row.space, readers), caller_id
        )


def listed(connection: Connection) -> list[Any]:
    """The id, task and space of each, and whether that task still exists."""
    own = pending_erasures.c
    rows = connection.execute(select(own.id, own.task_id, own.space)).all()
    stored = StoredTasks(connection).partitions_of(row.task_id for row in rows)
    return [(*row, row.task_id in stored) for row in rows]


def remove(connection: Connection, erasure_id: str, task_id: str) -> bool:
    require_scrub(connection)
    row = delete(pending_erasures).filter_by(id=erasure_id, task_id=task_id)
    return bool(connection.execute(row).rowcount)
