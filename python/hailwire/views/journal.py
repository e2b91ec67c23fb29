"""A task's journal, in words."""

import json
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import NamedTuple, Protocol

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from hailwire.rpc.content import DEFAULT_ARTIFACT, state_name
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry, Prompt
from hailwire.v1.message_pb2 import Part
from hailwire.v1.task_pb2 import Task, WatchTaskRequest
from hailwire.v1.task_pb2_grpc import TaskServiceStub
from hailwire.views.times import local_time, span_text

# Fillers, joiners and variation selectors: Python calls them printable, but they leave no mark.
BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)
REWRITTEN = "ran with these arguments instead, written from the user's words alone"
LISTED_STEPS = 10
FAILED_TRIES = (kinds.ENTRY_KIND_TRY_FAILED, kinds.ENTRY_KIND_CALL_FAILED)
UNDO = "undo:"
"""The prefix that a compensation's step name adds to the name of the step that it undoes."""


class Client(Protocol):
    @property
    def channel(self) -> grpc.aio.Channel: ...


class Excerpt(NamedTuple):
    text: str
    is_cut: bool


async def read_journal(
    client: Client, task_id: str, last: int, after: int = 0, for_replay: bool = False
) -> list[JournalEntry]:
    """The entries up to `last`, without waiting for more."""
    return [each async for each in stream_journal(client, task_id, last, after, for_replay)]


async def stream_journal(
    client: Client, task_id: str, last: int, after: int = 0, for_replay: bool = False
) -> AsyncGenerator[JournalEntry]:
    """Like `read_journal`, but without holding all the entries in memory."""
    if after >= last:
        return
    request = WatchTaskRequest(id=task_id, after_sequence=after, wants_worker_data=for_replay)
    stream = TaskServiceStub(client.channel).WatchTask(request)
    try:
        async for response in stream:
            for entry in response.entries:
                yield entry
                if entry.sequence >= last:
                    return
    finally:
        stream.cancel()


def display_state(task: Task) -> str:
    """The task's state, or "restarted" or "undoing" where the state would mislead."""
    if task.next_id:
        return "restarted"
    return "undoing" if task.is_undoing and not task.prompts else state_name(task.state)


def next_try_time(failed: JournalEntry) -> Timestamp | None:
    if not failed.wait_ms:
        return None
    due = Timestamp()
    due.FromMicroseconds(failed.time.ToMicroseconds() + failed.wait_ms * 1000)
    return due


def prompt_kind(prompt: Prompt) -> str:
    name = kinds.PromptKind.Name(prompt.kind)
    return name.removeprefix("PROMPT_KIND_").lower().replace("_", " ")


def describe_parts(parts: Iterable[Part]) -> str:
    return " ".join(map(_describe_part, parts))


def visible(json_text: str) -> str:
    """The same JSON with invisible characters escaped, since they can disguise a value."""
    text = "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in json_text)
    return BLANK.sub(lambda found: json.dumps(found[0])[1:-1], text)


def headline(entry: JournalEntry) -> tuple[str, str]:
    by, step = entry.actor and f"by {entry.actor}", entry.step
    has_failed = entry.payload.HasField("error")
    match entry.kind:
        case kinds.ENTRY_KIND_INTENT:
            return "undo" if step.startswith(UNDO) else "step", step.removeprefix(UNDO)
        case kinds.ENTRY_KIND_OUTCOME if entry.tries_again:
            return "next try", step
        case kinds.ENTRY_KIND_OUTCOME if entry.signal_sequence and not has_failed:
            return "received", f"the signal of entry {entry.signal_sequence}"
        case kinds.ENTRY_KIND_RESULT | kinds.ENTRY_KIND_OUTCOME if step.startswith(UNDO):
            return "not undone" if has_failed else "undone", step.removeprefix(UNDO)
        case kinds.ENTRY_KIND_TRY_FAILED | kinds.ENTRY_KIND_CALL_FAILED:
            due = next_try_time(entry)
            then = f", next at {local_time(due)}" if due else ""
            return "try failed", f"{step.removeprefix('call:')} (try {entry.try_number}{then})"
        case kinds.ENTRY_KIND_SIGNALED:
            return "signal", f"{entry.target} from {entry.actor}" if entry.actor else entry.target
        case kinds.ENTRY_KIND_RECEIVE:
            limit = f" for up to {span_text(entry.wait_ms / 1000)}" if entry.wait_ms else ""
            return "waiting", f"for the signal {entry.target}{limit}"
        case kinds.ENTRY_KIND_UNDOING:
            subject = f"{_some_of(entry.undo_steps)} because"
        case kinds.ENTRY_KIND_RETRIED if entry.target:
            return "forked", f"from {entry.target} {by}"
        case kinds.ENTRY_KIND_RETRIED:
            subject = f"{by} after the error".strip()
        case kinds.ENTRY_KIND_FINISHED if entry.is_restart:
            return "restarted", f"as task {entry.child_id}"
        case kinds.ENTRY_KIND_RESULT | kinds.ENTRY_KIND_OUTCOME:
            return "error" if has_failed else "result", step
        case kinds.ENTRY_KIND_CALL:
            return "call", step.removeprefix("call:")
        case kinds.ENTRY_KIND_REWRITTEN:
            subject = f"{step.removeprefix('call:')} {REWRITTEN}"
        case kinds.ENTRY_KIND_APPROVAL:
            subject = entry.target
        case kinds.ENTRY_KIND_SLEEP:
            return "sleep", f"{step} for {span_text(entry.wait_ms / 1000)}"
        case kinds.ENTRY_KIND_DELEGATE | kinds.ENTRY_KIND_SPAWN:
            subject = f"{entry.target} {entry.child_id}".strip()
        case kinds.ENTRY_KIND_CHILD_STARTED:
            return "started", f"{entry.target} {entry.child_id}"
        case kinds.ENTRY_KIND_PROMPTED:
            return "needs", f"{prompt_kind(entry.prompt)} {entry.prompt.id}"
        case kinds.ENTRY_KIND_PROMPT_CLOSED:
            return "closed", f"{prompt_kind(entry.prompt)} {entry.prompt.id} {by}".strip()
        case kinds.ENTRY_KIND_RESOLVED:
            how = kinds.Resolution.Name(entry.resolution).removeprefix("RESOLUTION_").lower()
            subject = f"{step} as {how} {by}"
        case kinds.ENTRY_KIND_OUTPUT:
            artifact = entry.payload.artifact.id
            name = "" if artifact == DEFAULT_ARTIFACT else artifact
            subject = f"{name} (replaced)".strip() if entry.replaces else name
        case kinds.ENTRY_KIND_USAGE:
            subject = f"{entry.token_count:,} tokens"
        case kinds.ENTRY_KIND_FINISHED:
            return state_name(entry.state), ""
        case _:
            subject = by or step or entry.target
    return kinds.EntryKind.Name(entry.kind).removeprefix("ENTRY_KIND_").lower(), subject


def content_of(entry: JournalEntry) -> str:
    payload = entry.payload
    if entry.is_erased:
        return "(erased)"
    said = describe_parts([*payload.message.parts, *payload.artifact.parts])
    data = payload.json or payload.step_arguments_json
    return payload.error.message or f"{said} {visible(data)}".strip()


def excerpt_of(entry: JournalEntry, characters: int) -> Excerpt:
    """Its content, with invisible characters not yet escaped, since that is slow on a long one."""
    payload = entry.payload
    if entry.is_erased:
        return Excerpt("(erased)", False)
    data = payload.json or payload.step_arguments_json
    said = describe_parts([*payload.message.parts, *payload.artifact.parts])
    is_about_data = data and entry.kind == kinds.ENTRY_KIND_PROMPTED
    text = payload.error.message or (data if is_about_data else f"{said} {data}".strip())
    return Excerpt(text[:characters], len(text) > characters)


def _some_of(steps: Sequence[str]) -> str:
    more = len(steps) - LISTED_STEPS
    return ", ".join(steps[:LISTED_STEPS]) + (f" and {more:,} more" if more > 0 else "")


def _describe_part(part: Part) -> str:
    if part.HasField("raw") or part.file_id or part.url:
        where = part.file_id or part.url or f"{len(part.raw):,} bytes"
        return f"[{part.filename or 'file'}: {where}]"
    return part.text or part.data_json
