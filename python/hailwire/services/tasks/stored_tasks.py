"""The part of the engine's interface that works inside another service's transaction."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from sqlalchemy import Connection, bindparam, select

from hailwire.services.tasks.deletion import record_content, redaction
from hailwire.services.tasks.storage import lineage, records, restart_chains
from hailwire.services.tasks.storage.tables import citations, journal, tasks
from hailwire.store.statements import Statement
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.task_record_pb2 import TaskRecord

_READERS = Statement(
    select(tasks.c.id, tasks.c.conversation_id, tasks.c.handler, tasks.c.space)
    .join_from(citations, tasks, citations.c.task_id == tasks.c.id)
    .where(citations.c.source_id == bindparam("id"))
)


class StoredTasks:
    """Reads the committed tasks of every server, and erases from their journals.

    After an erasure has committed, each task's owner must be told to `EngineApi.drop_cached`.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def record(self, task_id: str) -> TaskRecord:
        """Empty if there is no such task."""
        return TaskRecord.FromString(records.load(self._connection, task_id) or b"")

    def partitions_of(self, task_ids: Iterable[str]) -> dict[str, int]:
        """By id, for those that exist."""
        return dict(records.partitions_of(self._connection, [*task_ids]))

    def ids_in(self, space: str, conversation_id: str) -> set[str]:
        return {row[0] for row in records.states(self._connection, space, conversation_id)}

    def latest_in(self, space: str, conversation_id: str, count: int) -> list[TaskRecord]:
        return records.latest_in(self._connection, space, conversation_id, count)

    def citing(self, space: str, source_id: str, handler: str = "") -> dict[str, str]:
        """The tasks that have read or written an item, each with its conversation's id."""
        rows = _READERS.rows(self._connection, id=source_id)
        return {
            task_id: conversation_id or ""
            for task_id, conversation_id, own_handler, own_space in rows
            if own_space == space and handler in ("", own_handler)
        }

    def root_of(self, task_id: str) -> str:
        return lineage.root_of(self._connection, task_id)

    def tree_of(self, task_id: str) -> list[str]:
        return lineage.tree_of(self._connection, task_id)

    def forks_of(self, task_id: str) -> list[str]:
        return lineage.forks_of(self._connection, [task_id])

    def with_successors(self, task_ids: Iterable[str]) -> set[str]:
        return restart_chains.with_successors(self._connection, task_ids)

    def attachment_ids(self, task_ids: Iterable[str]) -> set[str]:
        """Of the files that these tasks were started with."""
        return {
            part.file_id
            for task_id in task_ids
            for first in records.entries(self._connection, task_id, 0, 1, None)
            for part in first.payload.message.parts
        }

    def attachment_ids_outside(self, space: str, conversation_id: str) -> Iterator[str]:
        """Of the files that callers have sent to the space's other conversations."""
        messages = (
            select(journal.c.body)
            .join(tasks, tasks.c.id == journal.c.task_id)
            .where(tasks.c.space == space, tasks.c.conversation_id != conversation_id)
            .where(tasks.c.parent_id.is_(None), journal.c.sequence == 1)
        )
        for body in self._connection.scalars(messages):
            yield from (e.file_id for e in JournalEntry.FromString(body).payload.message.parts)

    def with_payloads(self, task_id: str) -> Iterator[JournalEntry]:
        return redaction.with_payloads(self._connection, task_id)

    def quoting(self, task_id: str, has_quote: record_content.Choice) -> list[JournalEntry]:
        return redaction.quoting(self._connection, task_id, has_quote)

    def may_copy(self, task_id: str, chooses: record_content.Choice, was_erased: bool) -> bool:
        """Whether its owner has more to erase, with `EngineApi.erase_from_records`."""
        return record_content.may_copy(self._connection, task_id, chooses, was_erased)

    def erase(self, task_id: str, entries: Sequence[JournalEntry]) -> None:
        redaction.erase(self._connection, task_id, entries)

    def erase_message(self, task_id: str) -> None:
        redaction.erase_chosen(self._connection, task_id, lambda entry: entry.sequence == 1)

    def mask_message(self, task_id: str, change: Callable[[str], str]) -> None:
        redaction.mask(self._connection, task_id, change)
