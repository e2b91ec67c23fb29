"""What is left behind once a turn has its answer."""

from contextlib import suppress
from typing import Any

from hailwire.assistant import history, subagent_reports
from hailwire.assistant.context_providers import PATROL
from hailwire.assistant.delegation import SUBAGENT
from hailwire.assistant.messages import JsonObject, shortened
from hailwire.assistant.tool_use import ToolUse
from hailwire.rpc.errors import FailedPrecondition, PermissionDenied
from hailwire.rpc.size_limits import TASK_RESULT_CATEGORY
from hailwire.sdk.tasks.task import Task
from hailwire.v1.feedback_pb2 import FEEDBACK_KIND_TOOL_FAILURE, RecordFeedbackRequest
from hailwire.v1.working_memory_pb2 import DeleteEntryRequest, SaveEntryRequest

FINDING_SECONDS = 24 * 3600
MAX_FINDING_CHARACTERS = 100_000
MAX_FAILURE_CHARACTERS = 5000


async def record(
    task: Task, text: str, since: list[JsonObject], use: ToolUse | None, notes: dict[str, Any]
) -> None:
    """`use` is None if the turn's own record has been erased."""
    # What was read on the way to forgetting something may quote it.
    is_kept = use is not None and not any(name.startswith("forget_") for name in use.changes)
    with suppress(PermissionDenied, FailedPrecondition):
        if conversation_id := history.conversation_of(task):
            loaded = use.loaded if use else []
            await history.add_answer(
                task.mesh,
                conversation_id,
                task.id,
                text,
                since if is_kept else [],
                **notes,
                loaded=loaded,
            )
        elif task.info.handler == SUBAGENT:
            await subagent_reports.report(task, text)
        elif text and (name := schedule_name(task)):
            await _save_finding(task, name, text)
        if use and is_kept and use.broken:
            comment = shortened("\n".join(use.broken), MAX_FAILURE_CHARACTERS)
            failure = RecordFeedbackRequest(
                task_id=task.id, kind=FEEDBACK_KIND_TOOL_FAILURE, comment=comment
            )
            await task.mesh.send("FeedbackService/RecordFeedback", failure)


async def _save_finding(task: Task, name: str, text: str) -> None:
    """An untrusted run cannot replace a trusted run's finding, so it saves its own beside that."""
    finding = SaveEntryRequest(namespace=PATROL, key=name, ttl_seconds=FINDING_SECONDS)
    finding.value, beside = shortened(text, MAX_FINDING_CHARACTERS), f"{name} (later)"
    finding.category = TASK_RESULT_CATEGORY  # Which makes it as private as its task.
    try:
        await task.mesh.send("WorkingMemoryService/SaveEntry", finding)
    except FailedPrecondition:
        finding.key = beside
        await task.mesh.send("WorkingMemoryService/SaveEntry", finding)
    else:
        outdated = DeleteEntryRequest(namespace=PATROL, key=beside)
        with suppress(PermissionDenied):
            await task.mesh.send("WorkingMemoryService/DeleteEntry", outdated)


def schedule_name(task: Task) -> str:
    facts = task.metadata if task.info.is_unattended and isinstance(task.metadata, dict) else {}
    return str(facts.get("schedule", ""))


def patrol_name(task: Task) -> str:
    name = schedule_name(task)
    return name if name and task.metadata.get("is_patrol") else ""
