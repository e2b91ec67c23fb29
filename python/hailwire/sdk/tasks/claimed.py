"""One claim, from reading the journal to writing how the run ended."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from hailwire.rpc import tracing
from hailwire.rpc.call import Call, Peer
from hailwire.rpc.connection import Connection
from hailwire.rpc.content import agent_says
from hailwire.rpc.errors import (
    Aborted,
    Cancelled,
    DataLoss,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    ResourceExhausted,
)
from hailwire.rpc.json_text import dump_json
from hailwire.rpc.method import method_at
from hailwire.sdk.functions import error_for_caller, is_closing, leaves
from hailwire.sdk.loop_hooks import running_code
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.tasks.execution import Execution
from hailwire.sdk.tasks.history import History
from hailwire.sdk.tasks.scopes import Scope
from hailwire.sdk.tasks.task import Rejection, Task
from hailwire.sdk.tasks.writer import APPEND_JOURNAL, JournalWriter
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.message_pb2 import Message
from hailwire.v1.worker_pb2 import AppendJournalRequest, Claim, Notice, ReadJournalRequest

READ_JOURNAL = method_at("/hailwire.v1.WorkerService/ReadJournal")
RETRY_SECONDS = 1

TaskHandler = Callable[[Task], Coroutine[Any, Any, Any]]

log = logging.getLogger(__name__)


class Claimed:
    def __init__(
        self,
        claim_id: str,
        claim: Claim,
        peer: Peer,
        connection: Connection,
        on_park: Callable[["Claimed"], object],
    ) -> None:
        self.id = claim_id
        self._on_park = on_park
        self._read_bytes = 0
        self._task: Task | None = None
        self._end_span: Callable[[], None] | None = None
        self._claim = claim
        self._peer = peer
        self._connection = connection
        self._writer = JournalWriter(peer, claim_id, claim.task.id, self._note_refusal)
        self._execution: Execution | None = None
        self._early_news: list[Notice] = []
        self._refusal: Error | None = None

    @property
    def journal_bytes(self) -> int:
        return self._read_bytes + self._writer.written_bytes

    @property
    def is_parked(self) -> bool:
        execution = self._execution
        return execution is not None and execution.is_parked and not execution.is_lost

    @property
    def has_work_of_its_own(self) -> bool:
        """It is about to resume, or in an `asyncio.sleep` that a replay would start again."""
        return self._writer.has_asked_to_resume or bool(self._execution and self._execution.timers)

    def resume(self, claim: Claim) -> None:
        assert self._execution is not None
        self._claim = claim
        if self._task:
            self._task.info = claim.task
        self._execution.resume(claim.task.last_sequence)

    def receive(self, notice: Notice) -> None:
        if (execution := self._execution) is None:
            self._early_news.append(notice)
        elif notice.HasField("outcome"):
            execution.receive(notice.outcome)
        elif notice.please_yield:
            execution.yield_soon()
        elif notice.please_stop:
            execution.stop()
        elif notice.HasField("revoked"):
            execution.lose(stops_steps=isinstance(Error.from_status(notice.revoked), Cancelled))

    async def run(self, handlers: Mapping[str, TaskHandler]) -> None:
        try:
            await self._execute(handlers)
        except Error as error:
            self._refusal = error
        if (refusal := self._refusal) and not isinstance(refusal, Aborted):
            log.warning("task %s could not be journaled: %s", self._claim.task.id, refusal)
            last = JournalEntry(kind=kinds.ENTRY_KIND_YIELDED)
            if isinstance(
                refusal, InvalidArgument | ResourceExhausted
            ):  # It would only happen again.
                last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=kinds.TASK_STATE_FAILED)
                last.payload.error.CopyFrom(refusal.status)
            request = AppendJournalRequest(claim_id=self.id, entries=[last])
            with suppress(Error):
                await asyncio.sleep(RETRY_SECONDS)
                await self._peer.dispatch(request, Call(APPEND_JOURNAL))

    async def _read_journal(self) -> list[JournalEntry]:
        entries, last = list(self._claim.entries), self._claim.task.last_sequence
        while len(entries) < last:
            request = ReadJournalRequest(claim_id=self.id, after_sequence=len(entries))
            entries += (await self._peer.dispatch(request, Call(READ_JOURNAL))).entries
        self._read_bytes = sum(each.ByteSize() for each in entries)
        return entries[:last]  # Anything later comes as news.

    async def _execute(self, handlers: Mapping[str, TaskHandler]) -> None:
        execution = self._start(handlers, await self._read_journal())
        try:
            try:
                last = await asyncio.shield(execution.ending)
            finally:
                execution.stop_handler()
            # Their results are worth having, whatever became of the handler.
            while execution.steps.tasks:
                await asyncio.wait(execution.steps.tasks.values())
                execution.record_rest()
        except asyncio.CancelledError:
            execution.lose(stops_steps=True)
            raise
        execution.record_rest()
        if last and last.kind == kinds.ENTRY_KIND_FINISHED:
            await execution.settle_calls()
            if last.state != kinds.TASK_STATE_COMPLETED:
                last = execution.unknown_outcome or last
        if last and not execution.is_lost:
            self._writer.add(last)
            await self._writer.committed()
        elif execution.is_parked:  # The entry that parked it may still be on its way.
            await self._writer.committed()

    def _start(self, handlers: Mapping[str, TaskHandler], entries: list[JournalEntry]) -> Execution:
        info = self._claim.task
        execution = self._execution = Execution(
            (info.id, info.agent),
            History(entries),
            self._writer,
            info.last_sequence,
            self._note_parking,
        )
        for notice in self._early_news:
            self.receive(notice)
        if handler := handlers.get(info.handler):
            mesh = Mesh(self._connection, info.space, send=self._act_for_caller)
            task = self._task = Task(info, entries[0], execution, mesh)
            handling = self._handle(handler, task, execution, entries[0].is_erased)
            execution.add_branch(asyncio.create_task(handling))
        else:
            execution.diverge(f"this process has no handler {info.handler!r}")
        return execution

    async def _handle(
        self, handler: TaskHandler, task: Task, execution: Execution, is_erased: bool
    ) -> None:
        try:
            if is_erased:
                raise DataLoss(f"the message of task {task.id} has been erased")
            with tracing.task_span(self._claim.traceparent, self._claim.task.agent, task.id):
                self._end_span = tracing.tracer.ender() if tracing.tracer else None
                running_code.set(scope := Scope(handler(task)))
                execution.timers = scope.timers
                last = self._completed(await scope.coroutine)
        except BaseException as fault:
            if is_closing(fault):
                raise
            if execution.ending.done():
                return
            last = self._ended_by(fault, handler)
        is_in_doubt = execution.unknown_outcome and last.state != kinds.TASK_STATE_COMPLETED
        if (missing := execution.missing_step()) and not (is_in_doubt or is_erased):
            execution.diverge(f"the journal has {missing} next, but the handler ended")
        execution.end(last)

    def _completed(self, value: Any) -> JournalEntry:
        last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=kinds.TASK_STATE_COMPLETED)
        try:
            if isinstance(value, Message):
                last.payload.message.CopyFrom(value)
            elif value is not None:
                from_json(text := dump_json(value))  # Some JSON, such as 10**5000, cannot be read.
                last.payload.json = text  # type: ignore[assignment]
        except ValueError as error:
            raise Internal(
                f"the result of task {self._claim.task.id} is not JSON: {error}"
            ) from None
        if not 0 < len(last.payload.json) < 2**19:
            self._writer.check(last, "the result")
        return last

    def _ended_by(self, fault: BaseException, handler: TaskHandler) -> JournalEntry:
        info, first = self._claim.task, next(leaves(fault))
        last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=kinds.TASK_STATE_FAILED)
        if isinstance(first, Rejection):
            error: Error = FailedPrecondition(str(first))
            last.state = kinds.TASK_STATE_REJECTED
            last.payload.message.CopyFrom(agent_says(str(error)))
        else:
            error = error_for_caller(
                fault, f"{info.agent}.{info.handler}", handler, wraps_inner=False
            )
        last.payload.error.CopyFrom(error.status)
        return last

    def _note_parking(self) -> None:
        if self._end_span:  # A span is exported when it ends, and a wait may last for days.
            self._end_span()
        self._on_park(self)

    def _act_for_caller(self, request: Any, call: Call) -> Awaitable[Any]:
        call.acting_for = self._claim.acting_for
        return self._connection.dispatch(request, call)

    def _note_refusal(self, error: Error) -> None:
        self._refusal = error
        if self._execution:
            self._execution.lose(stops_steps=False)
