"""Runs the compensations of a task that has failed or been cancelled.

A dry run of the handler supplies the functions. Each then runs as a step, in a journal of their own
that begins at the UNDOING entry.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

from hailwire.rpc.content import text_of
from hailwire.rpc.errors import Aborted, Error, FailedPrecondition, ResolvedAsFailed
from hailwire.sdk.effect import Effect
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.tasks.argument_digests import digest_of
from hailwire.sdk.tasks.dry_run import DryRun
from hailwire.sdk.tasks.execution import Execution
from hailwire.sdk.tasks.handler_runner import TaskHandler
from hailwire.sdk.tasks.history import History
from hailwire.sdk.tasks.options import NO_OPTIONS
from hailwire.sdk.tasks.recorded_errors import raise_recorded
from hailwire.sdk.tasks.results import Unrestorable
from hailwire.sdk.tasks.steps import Step
from hailwire.sdk.tasks.task import Task
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1 import task_pb2
from hailwire.v1.journal_pb2 import JournalEntry


class _UndoHistory(History):
    def key_for(self, name: str, digest: bytes) -> str:
        return name  # Such as "undo:pay#2", which already says which step it compensates.


class CompensationRun:
    def __init__(self, info: task_pb2.Task, entries: Sequence[JournalEntry]) -> None:
        start = max(at for at, e in enumerate(entries) if e.kind == kinds.ENTRY_KIND_UNDOING)
        self._steps = list(entries[start].undo_steps)
        self._dry_run = DryRun(info, entries[:start], self._steps)
        self._resolutions = {e.step: e.resolution for e in entries[start:] if e.resolution}
        self._replay_fault = "a replay of the handler no longer gives it an undo"
        self.history = _UndoHistory(entries[start + 1 :])

    async def find_compensations(self, handler: TaskHandler | None, mesh: Mesh) -> None:
        last = await self._dry_run.replay(handler, mesh)
        if last.kind == kinds.ENTRY_KIND_STALLED:
            self._replay_fault = text_of(last.payload.message.parts)

    def first_fault(self) -> str:
        lost = [key for key in self._steps if key not in self._dry_run.compensations]
        return f"it could not undo {lost[0]}: {self._replay_fault}" if lost else ""

    def close(self, _: object = None) -> None:
        self._dry_run.stop_handler()

    async def run(self, task: Task) -> None:
        """Stands in for the handler."""
        execution, skipped = task._execution, []
        for key in self._steps:
            if self._resolutions.get(key) in (kinds.RESOLUTION_RETRY, kinds.RESOLUTION_FAIL):
                continue  # A person has found that it had no effect.
            step = await self._compensation_of(key, task)
            try:
                await task._perform(step)
            except ResolvedAsFailed:
                skipped.append(key)
            except Error as error:
                text = f"Task {task.id} could not undo {key}: {error}"
                await task._wait_for_person(
                    execution.stall_for(kinds.PROMPT_KIND_UNDO_FAILED, step.name, step, text)
                )
        if skipped:
            raise Aborted(f"a person gave up undoing {', '.join(skipped)}")

    async def _compensation_of(self, key: str, task: Task) -> Step:
        execution = task._execution
        if not (found := self._dry_run.compensations.get(key)):
            return _impossible(execution, key, self._replay_fault)
        result = self.history.results.get(key) or self._dry_run.history.results.get(key)
        if not result or result.payload.HasField("error"):
            text = (
                f"{key} of task {task.id} may or may not have had its effect, and is to be undone. "
                "If it had, resolve it as done with its result, which the compensation is given. "
                "Retry and fail both skip it, and run nothing."
            )
            await task._wait_for_person(
                execution.stall_for(kinds.PROMPT_KIND_UNKNOWN_OUTCOME, key, found.operation, text)
            )
        try:
            raise_recorded(result)
            value = found.value_of(result)
        except (Error, Unrestorable) as error:
            return _impossible(execution, key, str(error))
        undo, effect = found.options.undo, found.options.undo_effect
        assert undo is not None
        options = dataclasses.replace(found.options, undo=None)
        return Step(
            execution, f"undo:{key}", digest_of(key), undo, (value,), {}, effect, options, False
        )


def _impossible(execution: Execution, key: str, fault: str) -> Step:
    """It fails like any compensation, so a person can fix the code and retry, or do it by hand."""

    async def undo(*_: Any) -> NoReturn:
        raise FailedPrecondition(fault)

    name, effect = f"undo:{key}", Effect.IDEMPOTENT
    return Step(execution, name, digest_of(key), undo, (), {}, effect, NO_OPTIONS, False)
