"""Runs one step on the worker, as its effect allows."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hailwire.rpc.errors import (
    Error,
    OutcomeUnknown,
    StepFailed,
    is_transient,
)
from hailwire.rpc.json_text import dump_json
from hailwire.sdk.effect import Effect
from hailwire.sdk.functions import as_async, error_for_caller, is_cancellation, is_cut_off
from hailwire.sdk.tasks.execution import Execution
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.tool_pb2 import EFFECT_UNSAFE

MAX_TRIES = 5
FIRST_RETRY_SECONDS = 0.2

_threads = ThreadPoolExecutor(256, "hailwire-step")


@dataclass(slots=True)
class Step:
    execution: Execution
    function: Callable[..., Any]
    positional: tuple[Any, ...]
    named: dict[str, Any]
    effect: Effect
    digest: bytes
    key: str = ""
    source_ids: list[str] = field(default_factory=list)

    def begin(self, key: str) -> None:
        self.key = key
        is_read_only = self.effect is Effect.READ_ONLY
        self.execution.run_here(key, self._run(), self.digest if is_read_only else b"")

    async def _run(self) -> JournalEntry | None:
        execution, key = self.execution, self.key
        result = JournalEntry(kind=kinds.ENTRY_KIND_RESULT, step=key, digest=self.digest)
        intent = execution.history.beginnings.get(key)
        try:
            if intent and EFFECT_UNSAFE in (intent.effect, self.effect.value):
                raise OutcomeUnknown.of(execution.task_id, key, "its worker was lost while it ran")
            if self.effect is not Effect.READ_ONLY:
                intent = JournalEntry(kind=kinds.ENTRY_KIND_INTENT, step=key, digest=self.digest)
                intent.effect = self.effect.value
                execution.writer.add(intent)
                if not await execution.writer.committed() or execution.is_lost:
                    return None
            current_step.set(self)
            self._store(await self._try_repeatedly(), result)
        except Error as error:
            result.payload.Clear()
            result.payload.error.CopyFrom(error.status)
        return result

    async def _try_repeatedly(self) -> Any:
        attempt = 0
        while True:
            attempt += 1
            if self.key in self.execution.history.with_output:
                self.execution.history.with_output.remove(self.key)
                self.execution.writer.add(
                    JournalEntry(kind=kinds.ENTRY_KIND_RETRACTED, step=self.key)
                )
            try:
                return await as_async(self.function, _threads)(*self.positional, **self.named)
            except BaseException as fault:
                if is_cancellation(fault) or isinstance(fault, KeyboardInterrupt | GeneratorExit):
                    raise
                error = self._error_of(fault)
            if self.effect is Effect.UNSAFE or attempt == MAX_TRIES or not is_transient(error):
                raise error
            await asyncio.sleep(FIRST_RETRY_SECONDS * 2 ** (attempt - 1))

    def _error_of(self, fault: BaseException) -> Error:
        task_id = self.execution.task_id
        error = error_for_caller(
            fault, f"step {self.key} of task {task_id}", self.function, wraps_inner=False
        )
        if self.effect is Effect.UNSAFE and is_cut_off(fault):
            return OutcomeUnknown.of(task_id, self.key, f"it ended with {type(fault).__name__}")
        return (
            error if isinstance(fault, Error) else StepFailed.of(str(error), type(fault).__name__)
        )

    def _store(self, value: Any, result: JournalEntry) -> None:
        try:
            result.payload.json = dump_json(value)  # type: ignore[assignment]
            result.source_ids.extend(self.source_ids)
            if len(result.payload.json) > 2**19 or self.source_ids:
                self.execution.writer.check(result, "it")
        except (TypeError, ValueError, Error) as error:
            result.ClearField("source_ids")
            what = f"step {self.key} of task {self.execution.task_id}"
            raise StepFailed.of(
                f"{what} ran, but its result cannot be stored: {error}", "ValueError"
            ) from None


current_step: ContextVar[Step | None] = ContextVar("current_step", default=None)
