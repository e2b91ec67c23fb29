"""A task with its content, as far as it is on disk."""

from hailwire.rpc.content import FINAL_STATES, QUESTIONS, fold_artifacts
from hailwire.rpc.size_limits import MAX_MESSAGE_BYTES
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.task_pb2 import Task

_ASKED = (kinds.ENTRY_KIND_PROMPTED,)
_TALK = (kinds.ENTRY_KIND_CREATED, kinds.ENTRY_KIND_PROMPTED, kinds.ENTRY_KIND_PROMPT_CLOSED)
_CONTENT = (*_TALK, kinds.ENTRY_KIND_OUTPUT, kinds.ENTRY_KIND_RETRACTED, kinds.ENTRY_KIND_PROGRESS)


async def with_content(task_store: TaskStore, live: LiveTask) -> Task:
    task = live.saved_task()
    room = MAX_MESSAGE_BYTES - 64 - task.ByteSize()

    def fits(entry: JournalEntry, times: int = 1) -> bool:
        nonlocal room
        room -= times * (entry.payload.ByteSize() + 16)
        task.is_truncated |= room < 0
        return room >= 0

    # What a reader needs most comes first: the ending, or what waits for them.
    last = task.last_sequence
    if task.state in FINAL_STATES:
        for ending in await task_store.entries(live, last - 1, last):
            _add_ending(task, ending)
            room -= ending.payload.ByteSize() + 32
    asked: dict[int, JournalEntry] = {}
    for prompt in task.prompts:
        if prompt.sequence not in asked:  # One page usually has all of the later prompts too.
            span = prompt.sequence - 1, task.prompts[-1].sequence
            asked = {each.sequence: each for each in await task_store.entries(live, *span, _ASKED)}
        if (entry := asked.get(prompt.sequence)) and fits(entry, times=2):
            prompt.message.CopyFrom(entry.payload.message)
            prompt.arguments_json = entry.payload.json or entry.payload.step_arguments_json
            if entry.payload.HasField("approval"):
                prompt.approval.CopyFrom(entry.payload.approval)
    entries: list[JournalEntry] = []
    while room >= 0 and (
        page := await task_store.entries(
            live, entries[-1].sequence if entries else 0, last, _CONTENT
        )
    ):
        entries += [entry for entry in page if fits(entry)]
    _add_talk(task, entries)
    task.artifacts.extend(fold_artifacts(entries))
    if task.HasField("status_message") and task.state in FINAL_STATES:
        if room > task.status_message.ByteSize():
            task.history.append(task.status_message)
    elif task.prompts:
        task.status_message.CopyFrom(task.prompts[0].message)
    return task


def _add_ending(task: Task, ending: JournalEntry) -> None:
    payload = ending.payload
    task.result_json = payload.json
    if payload.HasField("error"):
        task.error.CopyFrom(payload.error)
    if payload.HasField("message"):
        task.status_message.CopyFrom(payload.message)


def _add_talk(task: Task, entries: list[JournalEntry]) -> None:
    for entry in entries:
        kind, payload = entry.kind, entry.payload
        if kind == kinds.ENTRY_KIND_CREATED:
            task.metadata_json = payload.json
        if not payload.HasField("message"):
            continue
        if kind == kinds.ENTRY_KIND_CREATED or (kind in _TALK and entry.prompt.kind in QUESTIONS):
            task.history.append(payload.message)
        elif kind == kinds.ENTRY_KIND_PROGRESS and task.state not in FINAL_STATES:
            task.status_message.CopyFrom(payload.message)
