"""One claim, from reading the journal to writing how the run ended."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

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
    OutcomeUnknown,
    ResourceExhausted,
)
from hailwire.rpc.json_text import dump_json
from hailwire.rpc.method import method_at
from hailwire.rpc.tracing import task_span
from hailwire.sdk.functions import error_for_caller
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.tasks.execution import Execution
from hailwire.sdk.tasks.history import History
from hailwire.sdk.tasks.task import Rejection, Task
from hailwire.sdk.tasks.writer import APPEND_JOURNAL, JournalWriter
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.message_pb2 import Message
from hailwire.v1.worker_pb2 import AppendJournalRequest, Claim, Notice, ReadJournalRequest

READ_JOURNAL = method_at("/hailwire.v1.WorkerService/ReadJournal")
RETRY_SECONDS = 1

TaskHandler = Callable[[Task], Awaitable[Any]]

log = logging.getLogger(__name__)


class Claimed:
    def __init__(self, claim_id: str, claim: Claim, peer: Peer, connection: Connection) -> None:
        self._id = claim_id
        self._claim = claim
        self._peer = peer
        self._connection = connection
        self._writer = JournalWriter(peer, claim_id, claim.task.id, self._note_refusal)
        self._execution: Execution | None = None
        self._early_news: list[Notice] = []
        self._refusal: Error | None = None

    def receive(self, notice: Notice) -> None:
        if (execution := self._execution) is None:
            self._early_news.append(notice)
        elif notice.HasField("outcome"):
            execution.receive(notice.outcome)
        elif notice.please_yield:
            execution.yield_soon()
        elif notice.HasField("revoked"):
            execution.lose(stops_steps=isinstance(Error.from_status(notice.revoked), Cancelled))

    async def run(self, handlers: Mapping[str, TaskHandler]) -> None:
        try:
            await self._execute(handlers, await self._read_journal())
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
            request = AppendJournalRequest(claim_id=self._id, entries=[last])
            with suppress(Error):
                await asyncio.sleep(RETRY_SECONDS)
                await self._peer.dispatch(request, Call(APPEND_JOURNAL))

    async def _read_journal(self) -> list[JournalEntry]:
        entries, last = list(self._claim.entries), self._claim.task.last_sequence
        while len(entries) < last:
            request = ReadJournalRequest(claim_id=self._id, after_sequence=len(entries))
            entries += (await self._peer.dispatch(request, Call(READ_JOURNAL))).entries
        return entries[:last]  # Anything later comes as news.

    async def _execute(
        self, handlers: Mapping[str, TaskHandler], entries: list[JournalEntry]
    ) -> None:
        info = self._claim.task
        execution = self._execution = Execution(
            info.id, History(entries), self._writer, info.last_sequence
        )
        for notice in self._early_news:
            self.receive(notice)
        if handler := handlers.get(info.handler):
            mesh = Mesh(self._connection, info.space, send=self._act_for_caller)
            task = Task(info, entries[0], execution, mesh)
            execution.add_branch(
                asyncio.create_task(self._handle(handler, task, execution, entries[0]))
            )
        else:
            execution.diverge(f"this process has no handler {info.handler!r}")
        try:
            last = await asyncio.shield(execution.ending)
        except asyncio.CancelledError:
            execution.lose(stops_steps=True)
            raise
        finally:
            for branch in execution.branches:
                branch.cancel()
            for step in execution.stoppable:
                execution.running[step].cancel()
        try:
            while (
                execution.running
            ):  # Their results are worth having, whatever became of the handler.
                await asyncio.wait(execution.running.values())
                execution.record_rest()
        except asyncio.CancelledError:
            execution.lose(stops_steps=True)
            raise
        execution.record_rest()
        if last and last.kind == kinds.ENTRY_KIND_FINISHED:
            await execution.settle_calls()
        if last and not execution.is_lost:
            self._writer.add(last)
            await self._writer.committed()

    async def _handle(
        self, handler: TaskHandler, task: Task, execution: Execution, first: JournalEntry
    ) -> None:
        try:
            if first.is_erased:
                raise DataLoss(f"the message of task {task.id} has been erased")
            with task_span(self._claim.traceparent, self._claim.task.agent, task.id):
                last = self._completed(await handler(task))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as fault:
            if execution.ending.done():
                return
            last = self._ended_by(fault, handler, execution)
        if missing := execution.missing_step():
            execution.diverge(f"the journal has {missing} next, but the handler ended")
        execution.end(last)

    def _completed(self, value: Any) -> JournalEntry:
        last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=kinds.TASK_STATE_COMPLETED)
        try:
            if isinstance(value, Message):
                last.payload.message.CopyFrom(value)
            elif value is not None:
                last.payload.json = dump_json(value)  # type: ignore[assignment]
        except ValueError as error:
            raise Internal(
                f"the result of task {self._claim.task.id} is not JSON: {error}"
            ) from None
        if not 0 < len(last.payload.json) < 2**19:
            self._writer.check(last, "the result")
        return last

    def _ended_by(
        self, fault: BaseException, handler: TaskHandler, execution: Execution
    ) -> JournalEntry:
        info, faults = self._claim.task, list(_leaves(fault))
        for each in faults:
            if isinstance(each, OutcomeUnknown) and (step := each.step_of(info.id)):
                stall = JournalEntry(
                    kind=kinds.ENTRY_KIND_STALLED,
                    step=step,
                    payload=kinds.Payload(message=agent_says(str(each))),
                )
                stall.prompt.kind = kinds.PROMPT_KIND_UNKNOWN_OUTCOME
                name = step.rpartition("#")[0]
                is_call = name.startswith("call:")
                stall.target = (
                    name.removeprefix("call:") if is_call else f"{info.agent}.{name}"[:200]
                )
                return stall
        last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=kinds.TASK_STATE_FAILED)
        if isinstance(faults[0], Rejection):
            error: Error = FailedPrecondition(str(faults[0]))
            last.state = kinds.TASK_STATE_REJECTED
            last.payload.message.CopyFrom(agent_says(str(error)))
        else:
            error = error_for_caller(
                faults[0], f"{info.agent}.{info.handler}", handler, wraps_inner=False
            )
        last.payload.error.CopyFrom(error.status)
        return last

    def _act_for_caller(self, request: Any, call: Call) -> Awaitable[Any]:
        call.acting_for = self._claim.acting_for
        return self._connection.dispatch(request, call)

    def _note_refusal(self, error: Error) -> None:
        self._refusal = error
        if self._execution:
            self._execution.lose(stops_steps=False)


def _leaves(fault: BaseException) -> Iterator[BaseException]:
    if isinstance(fault, BaseExceptionGroup):
        for inner in fault.exceptions:
            yield from _leaves(inner)
    else:
        yield fault
