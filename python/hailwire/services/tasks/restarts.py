"""A task that restarts goes on as a new one with an empty journal: "continue as new"."""

from hailwire.rpc.ids import new_id
from hailwire.rpc.signals import unreceived_signals
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage import restart_chains
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.task_record_pb2 import TaskRecord

CARRIED_KINDS = (
    *(kinds.ENTRY_KIND_CREATED, kinds.ENTRY_KIND_SIGNALED, kinds.ENTRY_KIND_OUTCOME),
    *(kinds.ENTRY_KIND_OBSERVED, kinds.ENTRY_KIND_WITHDRAWN),
)
_KEPT_IN_RECORD = {
    *("task", "bounds", "parent_step", "inbox_title", "is_quiet", "approvals"),
    *("link_bits", "word_bits", "traceparent", "partition", "signal_url_nonces"),
}
_NEW_IN_TASK = ("state", "is_parked", "last_sequence", "prompts", "child_count", "held_by")


def add_successor(
    task_store: TaskStore, task: LiveTask, last: JournalEntry, entries: list[JournalEntry]
) -> LiveTask:
    """It takes the task's place: the same parent, depth, allowance and labels."""
    record = TaskRecord()
    record.CopyFrom(task.record)
    for field, _ in record.ListFields():
        if field.name not in _KEPT_IN_RECORD:
            record.ClearField(field.name)  # type: ignore[arg-type]
    new = record.task
    for name in _NEW_IN_TASK:
        new.ClearField(name)  # type: ignore[arg-type]
    new.id, new.first_id = new_id(), new.first_id or task.id
    new.previous_id = task.id
    new.root_id = new.root_id if record.parent_step else new.id
    record.has_trusted_message = not new.is_untrusted
    task_store.add(successor := LiveTask(record, task.parent, task.identity))
    first = JournalEntry(kind=kinds.ENTRY_KIND_CREATED, actor=new.caller)
    first.is_erased = last.is_erased
    if not last.is_erased:
        first.payload.message.CopyFrom(last.payload.message)
        first.payload.json = entries[0].payload.json
        first.source_ids.extend(last.source_ids)
    new.create_time.CopyFrom(task_store.append(successor, first).time)
    for signal in unreceived_signals(entries):
        copy = JournalEntry()
        copy.CopyFrom(signal)
        record.signals.add(name=copy.target, sequence=task_store.append(successor, copy).sequence)
    task.task.next_id = new.id
    if task.parent and (wait := task.parent.record.waits.get(record.parent_step)):
        wait.child_id = new.id
        task_store.touch(task.parent)
    task_store.also_write(
        lambda connection: restart_chains.add(connection, new.first_id, task.id, new.id)
    )
    return successor


async def latest_of(task_store: TaskStore, task: LiveTask) -> LiveTask:
    """The task itself, unless it has restarted."""
    if task.task.next_id:
        task = await latest_in_chain(task_store, task.task.first_id or task.id) or task
    while task.task.next_id and (later := await task_store.load(task.task.next_id)):
        task = later  # This restart is not on disk yet.
    return task


async def latest_in_chain(task_store: TaskStore, first_id: str) -> LiveTask | None:
    latest_id = await task_store.store.read(restart_chains.latest_id, first_id)
    return await task_store.load(latest_id) if latest_id else None
