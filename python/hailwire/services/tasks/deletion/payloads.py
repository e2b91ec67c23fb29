"""Erases the payloads of a task and of its successors and forks, which have copies."""

from sqlalchemy import Connection

from hailwire.services.files import orphans
from hailwire.services.tasks.deletion import record_content, redaction
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.storage import lineage
from hailwire.v1.journal_pb2 import JournalEntry


async def erase_payloads(
    engine: Engine, task_id: str, space: str, partition: int, source_ids: set[str]
) -> int:
    """With no ids, all of them. Gives how many entries that was."""

    def chooses(entry: JournalEntry) -> bool:
        return not source_ids or not source_ids.isdisjoint(entry.source_ids)

    def erase(connection: Connection) -> tuple[dict[str, int], list[str]]:
        task_ids = lineage.with_copies(connection, [task_id])
        counts = {each: redaction.erase_chosen(connection, each, chooses) for each in task_ids}
        orphans.disown(connection, space, [each for each in task_ids if counts[each]])
        return counts, [
            e for e in task_ids if record_content.may_copy(connection, e, chooses, counts[e] > 0)
        ]

    task_store, total = engine.task_store, 0
    await task_store.committed()
    while True:
        counts, record_ids = await task_store.write_as_owner([partition], erase)
        engine.note_erasure(counts)
        total += sum(counts.values())
        if not record_ids:
            return total
        await record_content.erase(task_store, record_ids, chooses)
