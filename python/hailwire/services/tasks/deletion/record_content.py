"""Erases the content that is in a task's record, which only the task's owner can change.

That is its labels, and an ending that is decided but not yet journaled.
"""

import functools
import json
from collections.abc import Callable, Iterable

from sqlalchemy import Connection, delete

from hailwire.rpc.errors import DataLoss
from hailwire.services.tasks.storage import records
from hailwire.services.tasks.storage.tables import labels
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.store.scrubber import require_scrub
from hailwire.v1.journal_pb2 import JournalEntry, Payload
from hailwire.v1.task_record_pb2 import TaskRecord

# These labels are digests. Without them, a resent chat would bring back what was erased.
KEPT_LABEL_PREFIX = "openai/"

Choice = Callable[[JournalEntry], bool]


def may_copy(connection: Connection, task_id: str, chooses: Choice, was_erased: bool) -> bool:
    """Whether the task's record has what is being erased, or it may be about to journal that.

    If so, call `erase` and then erase the journals again. `was_erased` is whether its own just was.
    """
    record = TaskRecord.FromString(records.load(connection, task_id) or b"")
    has_content = _endings(record, chooses) or _label_names(record, chooses)
    return bool(has_content) or (was_erased and record.pending_end.is_restart)


async def erase(task_store: TaskStore, task_ids: Iterable[str], chooses: Choice) -> None:
    for task_id in task_ids:
        if task := await task_store.load(task_id):
            task_store.touch(task)
            for ending in _endings(task.record, chooses):
                # Its parent and its caller still need some error.
                ending.payload.CopyFrom(Payload(error=DataLoss("the cause was erased").status))
                ending.is_erased = True
            for name in _label_names(task.record, chooses):
                del task.task.labels[name]
                task_store.also_write(functools.partial(_remove_label, task_id, name))
    task_store.also_write(require_scrub)
    await task_store.committed()


def _endings(record: TaskRecord, chooses: Choice) -> list[JournalEntry]:
    endings = record.pending_end, record.end_after_undo
    return [e for e in endings if e.HasField("payload") and not e.is_erased and chooses(e)]


def _label_names(record: TaskRecord, chooses: Choice) -> list[str]:
    """A label is chosen if an entry that held only its value would be."""
    return [
        name
        for name, value in record.task.labels.items()
        if not name.startswith(KEPT_LABEL_PREFIX)
        and chooses(JournalEntry(payload=Payload(json=json.dumps(value, ensure_ascii=False))))
    ]


def _remove_label(task_id: str, name: str, connection: Connection) -> None:
    connection.execute(delete(labels).filter_by(task_id=task_id, name=name))
