"""Our tasks and journals, as A2A's tasks and updates.

A line of restarts is one A2A task, with the id of the first and the content of the latest.
"""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import InvalidParamsError, UnsupportedOperationError
from google.protobuf.timestamp_pb2 import Timestamp

from hailwire.gateways.a2a.callers import Caller
from hailwire.gateways.bodies import convert
from hailwire.rpc.call import pull
from hailwire.rpc.content import FINAL_STATES, QUESTIONS, agent_says, fold_artifacts, state_name
from hailwire.rpc.errors import NotFound
from hailwire.rpc.schemas.json_text import string_in
from hailwire.toolkits.a2a.parts import artifact_out, message_out
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.envelope_pb2 import Status
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.message_pb2 import Artifact, Message, Part
from hailwire.v1.task_pb2 import GetTaskRequest, Task, WatchTaskRequest, WatchTaskResponse
from hailwire.views.journal import read_journal

STATES: dict[int, Any] = {
    number: a2a.TaskState.Value(name) for name, number in kinds.TaskState.items()
}
RESULT_ARTIFACT = "result"
MAX_EARLIER_TASKS = 100
# What waits for an approver or an operator is not the caller's to see or to answer.
HELD_UP = agent_says("Waiting for a decision on the agent's side.")

Event = a2a.TaskStatusUpdateEvent | a2a.TaskArtifactUpdateEvent


def id_of(task: Task) -> str:
    return task.first_id or task.id


async def own_task(caller: Caller, task_id: str) -> Task:
    if not task_id:
        raise InvalidParamsError("the task's id is required")
    unknown = NotFound(f"you have no task {task_id[:64]!r} with agent {caller.agent!r}")
    if not (
        task_id.isascii()
        and task_id.isalnum()
        and task_id == task_id.lower()
        and len(task_id) <= 64
    ):
        raise unknown
    try:
        task = await _get(caller, task_id, wants_latest=True)
    except NotFound:
        raise unknown from None
    if (task.caller_id, task.agent) != (caller.identity.key_id, caller.agent):
        raise unknown
    return task


async def latest_first(caller: Caller, task: Task) -> AsyncGenerator[Task]:
    """The task, and then the nearest of those that it continues."""
    yield task
    with suppress(NotFound):
        for _ in range(MAX_EARLIER_TASKS):
            if not task.previous_id:
                return
            yield (task := await _get(caller, task.previous_id))


def require_unfinished(task: Task) -> None:
    if task.state in FINAL_STATES:
        raise UnsupportedOperationError(
            f"task {id_of(task)} has finished as {state_name(task.state)}"
        )


async def task_out(
    caller: Caller, ours: Task, history_length: int | None = None, has_artifacts: bool = True
) -> a2a.Task:
    task = a2a.Task(id=id_of(ours), context_id=caller.context_of(ours))
    state, said = (
        _state_out(ours.state, bool(ours.first_id)),
        _last_words(ours.status_message, ours.error),
    )
    if ours.prompts and ours.prompts[0].kind not in QUESTIONS:
        state, said = a2a.TASK_STATE_AUTH_REQUIRED, HELD_UP
    # A question keeps the id that streams gave it, whatever the journal gains while it is open.
    sequence = ours.prompts[0].sequence if ours.prompts else ours.last_sequence
    _status_out(caller, task, state, ours.update_time, said, f"{ours.id}-{sequence}", task.status)
    artifacts: Sequence[Artifact] = ()
    if has_artifacts:
        artifacts = ours.artifacts
        if ours.is_truncated:
            artifacts = fold_artifacts(await read_journal(caller, ours.id, ours.last_sequence))
        artifacts = (*artifacts, *_result(ours.result_json))
    first = 0 if history_length is None else max(0, len(ours.history) - history_length)
    if ours.first_id:  # The agent gave itself the first message.
        first = max(first, 1)
    history, files_url = ours.history[first:], caller.files_url(task.id)

    def add_content() -> None:
        for artifact in artifacts:
            artifact_out(artifact, task.artifacts.add(), files_url)
        for position, message in enumerate(history, first):
            turn = task.history.add(task_id=task.id, context_id=task.context_id)
            message_out(message, turn, f"{ours.id}-h{position}", files_url)

    await convert(add_content, sum(each.ByteSize() for each in (*artifacts, *history)))
    return task


async def snapshot_at(caller: Caller, task_id: str, sequence: int) -> a2a.Task:
    """As much of the task at this entry as `updates` needs in order to go on from there."""
    ours = await _get(caller, task_id)
    entries = await read_journal(caller, task_id, sequence)
    task = a2a.Task(id=id_of(ours), context_id=caller.context_of(ours))
    task.status.state = _state_out(entries[-1].state, bool(ours.first_id))
    task.artifacts.extend(a2a.Artifact(artifact_id=each.id) for each in fold_artifacts(entries))
    return task


async def updates(
    caller: Caller, task: a2a.Task, watched_id: str, after: int, ends_at_prompt: bool
) -> AsyncGenerator[tuple[tuple[str, int], list[Event]]]:
    """For each entry after the one that `task` shows: its task and number, and what it changes."""
    state, known = task.status.state, {artifact.artifact_id for artifact in task.artifacts}
    while task_id := watched_id:
        watched_id = ""
        async with aclosing(_watch(caller, task_id, after)) as stream:
            async for response in stream:
                for entry in response.entries:
                    if entry.is_restart:  # The successor's artifacts replace those of their ids.
                        watched_id, after, known = entry.child_id, 0, set()
                        continue
                    changes = await _artifacts_of(caller, task_id, entry)
                    events = [*_artifact_events(caller, task, changes, known)]
                    if update := _status_event(caller, task, task_id, entry, state):
                        state = update.status.state
                        events.append(update)
                    yield (task_id, entry.sequence), events
                    is_prompt = entry.kind == kinds.ENTRY_KIND_PROMPTED
                    if ends_at_prompt and is_prompt and entry.prompt.id in response.open_prompt_ids:
                        return


async def _artifacts_of(
    caller: Caller, task_id: str, entry: JournalEntry
) -> list[tuple[Artifact, bool]]:
    """Each with whether it replaces the artifact of its id."""
    if entry.kind == kinds.ENTRY_KIND_OUTPUT and not entry.is_erased:
        return [(entry.payload.artifact, entry.replaces)]
    if entry.kind == kinds.ENTRY_KIND_FINISHED:
        return [(artifact, True) for artifact in _result(entry.payload.json)]
    if entry.kind != kinds.ENTRY_KIND_RETRACTED:
        return []
    # A2A cannot take parts back, so what they were in is sent again without them.
    entries = await read_journal(caller, task_id, entry.sequence)
    touched = {
        e.payload.artifact.id
        for e in entries
        if e.kind == kinds.ENTRY_KIND_OUTPUT and e.step == entry.step
    }
    left = {artifact.id: artifact for artifact in fold_artifacts(entries)}
    return [(left.get(name, Artifact(id=name)), True) for name in sorted(touched)]


def _artifact_events(
    caller: Caller, task: a2a.Task, changes: list[tuple[Artifact, bool]], known: set[str]
) -> Iterator[Event]:
    for artifact, replaces in changes:
        event = a2a.TaskArtifactUpdateEvent(task_id=task.id, context_id=task.context_id)
        event.append, event.last_chunk = artifact.id in known and not replaces, artifact.is_closed
        artifact_out(artifact, event.artifact, caller.files_url(task.id))
        known.add(artifact.id)
        yield event


def _status_event(
    caller: Caller, task: a2a.Task, watched_id: str, entry: JournalEntry, before: int
) -> a2a.TaskStatusUpdateEvent | None:
    state, said, payload = _state_out(entry.state, watched_id != task.id), None, entry.payload
    if entry.kind == kinds.ENTRY_KIND_PROMPTED:
        is_question = entry.prompt.kind in QUESTIONS
        state, said = (
            (state, payload.message) if is_question else (a2a.TASK_STATE_AUTH_REQUIRED, HELD_UP)
        )
    elif entry.state in FINAL_STATES:
        said = _last_words(payload.message, payload.error)
    elif state not in (a2a.TASK_STATE_SUBMITTED, a2a.TASK_STATE_WORKING):
        return None  # Another branch, while the prompt stays open.
    elif entry.kind == kinds.ENTRY_KIND_PROGRESS:
        said = payload.message
    elif state == before:
        return None
    event = a2a.TaskStatusUpdateEvent(task_id=task.id, context_id=task.context_id)
    _status_out(
        caller, task, state, entry.time, said, f"{watched_id}-{entry.sequence}", event.status
    )
    return event


def _state_out(state: int, has_restarted: bool) -> Any:
    is_between = has_restarted and state == kinds.TASK_STATE_SUBMITTED
    return a2a.TASK_STATE_WORKING if is_between else STATES[state]


def _status_out(
    caller: Caller,
    task: a2a.Task,
    state: a2a.TaskState,
    time: Timestamp,
    said: Message | None,
    spare_id: str,
    into: a2a.TaskStatus,
) -> None:
    into.state = state
    into.timestamp.CopyFrom(time)
    if said is not None:
        message_out(said, into.message, spare_id, caller.files_url(task.id))
        into.message.task_id, into.message.context_id = task.id, task.context_id


def _last_words(message: Message, error: Status) -> Message | None:
    return message if message.parts else agent_says(error.message) if error.message else None


def _result(result_json: str) -> list[Artifact]:
    if not result_json:
        return []
    text = string_in(result_json)
    part = Part(data_json=result_json) if text is None else Part(text=text)
    return [Artifact(id=RESULT_ARTIFACT, parts=[part], is_closed=True)]


async def _get(caller: Caller, task_id: str, wants_latest: bool = False) -> Task:
    request = GetTaskRequest(id=task_id, wants_latest=wants_latest)
    task: Task = (await caller.ask("TaskService/GetTask", request)).task
    return task


def _watch(caller: Caller, task_id: str, after: int) -> AsyncGenerator[WatchTaskResponse]:
    request = WatchTaskRequest(id=task_id, after_sequence=after)
    return pull(caller.router.dispatch, request, caller.call("TaskService/WatchTask"))
