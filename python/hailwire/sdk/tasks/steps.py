"""Runs one step on the worker, as its effect allows."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hailwire.rpc.errors import (
    DeadlineExceeded,
    Error,
    OutcomeInDoubt,
    StepFailed,
    is_worth_retrying,
)
from hailwire.sdk.effect import Effect
from hailwire.sdk.functions import (
    error_for_caller,
    failure_details,
    in_thread,
    is_closing,
    is_cut_off,
    leaves,
)
from hailwire.sdk.loop_hooks import USER_CODE, running_code
from hailwire.sdk.tasks import results
from hailwire.sdk.tasks.execution import Execution
from hailwire.sdk.tasks.options import Options
from hailwire.sdk.tasks.shown_arguments import show_arguments
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.tool_pb2 import EFFECT_UNSAFE

MAX_SCHEMA_CHARACTERS = 64_000

_threads = ThreadPoolExecutor(256, "hailwire-step")


@dataclass(slots=True)
class Step:
    execution: Execution
    name: str
    digest: bytes
    function: Callable[..., Any]
    positional: tuple[Any, ...]
    named: dict[str, Any]
    effect: Effect
    options: Options
    keeps_result: bool = True
    key: str = ""
    source_ids: list[str] = field(default_factory=list)
    _shown: bytes = b""

    @property
    def may_have_effect(self) -> bool:
        return self.effect is not Effect.READ_ONLY

    def launch(self, key: str) -> None:
        self.key, execution = key, self.execution
        begun = execution.history.beginnings.get(key)
        if begun and begun.kind == kinds.ENTRY_KIND_TRY_FAILED:
            execution.leave_to_server(key, begun)
            return
        read_only_digest = b"" if self.may_have_effect else self.digest
        execution.steps.start(key, self._run(begun), read_only_digest, execution.note_step_end)
        if self.options.undo:
            execution.steps.with_undo.add(key)

    def describe(self, stall: JournalEntry) -> None:
        stall.target = f"{self.execution.agent}.{self.name}"[:200]
        stall.payload.step_arguments_json = self._arguments()
        schema = results.result_schema(self.function) if self.keeps_result else ""
        if len(schema) <= MAX_SCHEMA_CHARACTERS:
            stall.prompt.result_schema_json = schema

    def _arguments(self) -> Any:
        """As they were before the step ran, since it may change them."""
        self._shown = self._shown or show_arguments(
            self.function, self.positional, self.named, self.effect is Effect.UNSAFE
        )
        return self._shown

    async def _run(self, intent: JournalEntry | None) -> None:
        running_code.set(USER_CODE)
        execution, key = self.execution, self.key
        result = JournalEntry(kind=kinds.ENTRY_KIND_RESULT, step=key, digest=self.digest)
        try:
            if intent and EFFECT_UNSAFE in (intent.effect, self.effect.value):
                raise OutcomeInDoubt.of(execution.task_id, key, "its worker was lost while it ran")
            if self.effect is not Effect.READ_ONLY:
                intent = JournalEntry(kind=kinds.ENTRY_KIND_INTENT, step=key, digest=self.digest)
                intent.effect, intent.has_undo = self.effect.value, bool(self.options.undo)
                if arguments := self._arguments():
                    intent.payload.step_arguments_json = arguments
                execution.writer.add(intent)
                if not await execution.writer.committed() or execution.is_lost:
                    return
            current_step.set(self)
            try:
                value = await self._try()
            except Error as error:
                self._ask_for_retry(error, result)
                raise
            if self.keeps_result:
                self._store(value, result)
        except Error as error:
            result.payload.Clear()
            result.payload.error.CopyFrom(error.status)
        execution.steps.finished[key] = result

    async def _try(self) -> Any:
        execution, limit = self.execution, None
        if self.key in execution.history.with_output:
            execution.history.with_output.remove(self.key)
            execution.writer.add(JournalEntry(kind=kinds.ENTRY_KIND_RETRACTED, step=self.key))
        self.source_ids.clear()
        try:
            if self.options.timeout is None:
                return await self._call()
            async with asyncio.timeout(self.options.timeout) as limit:
                return await self._call(limit)
        except BaseException as fault:
            is_stopped = isinstance(fault, asyncio.CancelledError) and (
                self.key in execution.steps.stopped
            )
            if is_stopped or is_closing(fault):
                raise
            raise (self._late() if limit and limit.expired() else self._error_of(fault)) from None

    def _ask_for_retry(self, error: Error, result: JournalEntry) -> None:
        """The server decides. It is not asked where the answer is sure to be no."""
        retry, history = self.options.retry, self.execution.history
        is_repeatable = self.effect is not Effect.UNSAFE
        if (is_repeatable or (retry and not isinstance(error, OutcomeInDoubt))) and (
            is_worth_retrying(error) and self.key not in self.execution.steps.stopped
        ):
            result.kind, result.effect = kinds.ENTRY_KIND_TRY_FAILED, self.effect.value
            result.try_number = history.failed_tries.get(self.key, 0) + 1
            if retry:
                result.retry.CopyFrom(retry.to_message())

    def _late(self) -> Error:
        task_id, cause = self.execution.task_id, f"took over {self.options.timeout:g} s"
        if self.effect is Effect.UNSAFE:
            return OutcomeInDoubt.of(task_id, self.key, f"it {cause}")
        return DeadlineExceeded(f"step {self.key} of task {task_id} {cause}")

    async def _call(self, limit: asyncio.Timeout | None = None) -> Any:
        if inspect.iscoroutinefunction(self.function):
            return await self.function(*self.positional, **self.named)
        running = in_thread(_threads, self.function, self.positional, self.named)
        try:
            value = await asyncio.shield(running)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and a clean-up must come after whatever it still does.
            is_late = limit is not None and limit.expired()
            if self.effect is Effect.READ_ONLY or self.execution.is_lost or is_late:
                running.cancel()
                raise
            if inspect.iscoroutine(value := await running):
                value.close()
                raise
        return await value if inspect.isawaitable(value) else value

    def _error_of(self, fault: BaseException) -> Error:
        task_id = self.execution.task_id
        error = error_for_caller(
            fault, f"step {self.key} of task {task_id}", self.function, wraps_inner=False
        )
        if self.effect is Effect.UNSAFE and is_cut_off(fault):
            return OutcomeInDoubt.of(task_id, self.key, f"it ended with {type(fault).__name__}")
        if isinstance(fault, Error):
            return error
        return StepFailed.of(
            str(error), type(fault).__name__, *failure_details(next(leaves(fault)))
        )

    def _store(self, value: Any, result: JournalEntry) -> None:
        try:
            results.store(value, self.function, result.payload)
            result.source_ids.extend(self.source_ids)
            if self.source_ids or result.ByteSize() > 2**19:
                self.execution.writer.check(result, "it")
        except Exception as error:
            result.ClearField("source_ids")
            what = f"step {self.key} of task {self.execution.task_id}"
            raise StepFailed.of(
                f"{what} ran, but its result cannot be stored: {error}", "ValueError"
            ) from None


current_step: ContextVar[Step | None] = ContextVar("current_step", default=None)
